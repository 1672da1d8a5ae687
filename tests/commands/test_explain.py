import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from heedmap.attribution.classifiers import DEFAULT_METHOD, load_classifier
from heedmap.attribution.methods import attribute
from heedmap.commands.explain import MAX_SLICE_COUNT, explain
from heedmap.utils.errors import HeedmapError
from heedmap.utils.imaging import apply_clahe
from tests.attribution import vit_models
from tests.encoders.pretrained import save_transformers

LABELS = ["Effusion", "tabby, tabby cat", "=../$x^$", "crane", "crane"]
IMAGE = np.random.default_rng(0).integers(60, 256, (80, 160), dtype=np.uint8)
CUSTOM_MODEL_OPTIONS = {
    "model": "custom_vit:build",
    "weights": "best.pt",
    "size": 32,
    "mean": 0.5,
    "std": 0.25,
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory with an image, a saved classifier, and a custom model's code and checkpoint."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("xray.png")
    model = vit_models.build_vit("vit")
    model.config.id2label = dict(enumerate(LABELS))
    save_transformers(model, tmp_path / "vit")
    Path("custom_vit.py").write_text(
        "from tests.attribution import vit_models\n"
        "build = lambda: vit_models.create_timm_model('vit_tiny_patch16_224')"
    )
    timm_state = vit_models.build_vit("timm").state_dict()
    state = {f"module.{key}": value for key, value in timm_state.items()}
    torch.save({"model_state_dict": state, "epoch": 3, "auroc": np.float64(0.8)}, "best.pt")
    yield
    sys.modules.pop("custom_vit", None)


def read_explanation_rows(result):
    return pd.read_csv(result.folder / "explanations.csv")


def test_explain_writes_figure_overlay_and_heatmap_per_class():
    result = explain("xray.png", model="vit", out="out", target="Tabby Cat,2", activation="softmax")
    rows = read_explanation_rows(result)
    classifier = load_classifier("vit")
    assert rows.finding.tolist() == [LABELS[1], f"'{LABELS[2]}"]
    assert rows.figure.tolist() == ["xray/1-tabby.figure.png", "xray/2-x.figure.png"]
    assert rows.loc[0, ["left", "top", "right", "bottom"]].tolist() == [48, 8, 112, 72]
    pixels = classifier.preprocess_image(IMAGE)[0]
    expected = classifier.module(pixels).logits.softmax(1)[0, 1:3].detach()
    np.testing.assert_allclose(rows.probability, expected, atol=1e-5)
    heatmaps = np.stack([np.load(result.folder / name) for name in rows["map"]])
    np.testing.assert_allclose(
        heatmaps, attribute(classifier.module, pixels, DEFAULT_METHOD, [1, 2])[0]
    )

    overlay = np.array(Image.open(result.folder / rows.overlay[0])).astype(int)
    assert overlay.shape == (80, 160, 3)
    assert (overlay[:, :48] == IMAGE[:, :48, None] // 3).all()
    row, column = np.unravel_index(heatmaps[0].argmax(), (4, 4))
    red, _, blue = overlay[8 + 16 * row + 8, 48 + 16 * column + 8]
    assert red > blue + 50
    with pytest.raises(HeedmapError, match="--overwrite"):
        explain("xray.png", model="vit", out="out")


def test_explain_reports_probabilities_only_for_known_activation():
    assert (
        read_explanation_rows(explain("xray.png", model="vit", out="out")).probability.isna().all()
    )
    model = vit_models.build_vit("vit")
    model.config.problem_type = "multi_label_classification"
    explanation = load_classifier(save_transformers(model, Path("multi"))).explain_image(IMAGE)
    np.testing.assert_allclose(
        explanation.probabilities, torch.tensor(explanation.logits).sigmoid()
    )


def test_explain_applies_custom_checkpoint_and_preprocessing():
    options = {"clahe": True, "classes": list("abcde"), "activation": "sigmoid", "target": "d"}
    rows = read_explanation_rows(
        explain(["xray.png"], out="out", **CUSTOM_MODEL_OPTIONS, **options)
    )
    gray = np.array(Image.fromarray(apply_clahe(IMAGE)).resize((32, 32), Image.Resampling.BILINEAR))
    pixels = (torch.tensor(gray).expand(1, 3, 32, 32) / 255 - 0.5) / 0.25
    expected = vit_models.build_vit("timm")(pixels)[0, 3].sigmoid().item()
    assert rows.probability.tolist() == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "dog"}, 'got "dog"'),
        ({"target": 5}, "from 0 to 4"),
        ({"target": "crane"}, r"\[3, 4\]"),
        ({"target": 1, "method": "rollout"}, "got rollout, which is class-agnostic"),
        ({"method": "cam"}, "method: expected one of"),
        ({"activation": "relu"}, "--activation"),
        ({"classes": ["a", "b"]}, "--classes: expected 5 names.*got 2"),
        ({"size": 30}, "multiple of 8"),
        ({"std": 0}, "std: expected finite, positive"),
        ({"model": "custom_vit:build", "size": 32}, "add --weights, --mean, --std"),
        (CUSTOM_MODEL_OPTIONS | {"model": "custom_vit.py:absent"}, "absent"),
        (CUSTOM_MODEL_OPTIONS | {"size": 64}, "Check --size"),
        (CUSTOM_MODEL_OPTIONS | {"weights": "xray.png"}, "corrupt"),
        (CUSTOM_MODEL_OPTIONS | {"weights": "absent.pt"}, "no such file"),
        (CUSTOM_MODEL_OPTIONS | {"weights": "vit/model.safetensors"}, "do not fit"),
    ],
)
def test_explain_rejects_invalid_option_and_writes_nothing(options, message):
    with pytest.raises(HeedmapError, match=message):
        explain("xray.png", out="out", **{"model": "vit"} | options)
    assert not Path("out").exists()


def test_explain_rejects_pickled_module():
    torch.save(torch.nn.Linear(1, 1), "best.pt")
    with pytest.raises(HeedmapError, match="state_dict"):
        explain("xray.png", out="out", **CUSTOM_MODEL_OPTIONS)


def test_explain_accepts_short_volume_and_lists_failures():
    Path("corrupt.png").write_bytes(Path("xray.png").read_bytes()[:200])
    for name, slice_count in (("short.nii", 2), ("long.nii", MAX_SLICE_COUNT + 1)):
        voxels = np.random.default_rng(0).random((16, 16, slice_count), np.float32)
        nibabel.Nifti1Image(voxels, np.diag([1, 1, 5, 1])).to_filename(name)
    result = explain(["corrupt.png", "short.nii", "long.nii"], model="vit", out="out")
    assert read_explanation_rows(result).case.tolist() == ["short/slice-00", "short/slice-01"]
    assert pd.read_csv("out/failed.csv").case.tolist() == ["corrupt", "long"]
    assert "heedmap predict" in result.failed[1].reason
    with pytest.raises(HeedmapError, match="no case could be used"):
        explain("corrupt.png", model="vit", out="none")
    assert Path("none/failed.csv").exists()


def test_explain_accepts_real_ct_slice(data_directory):
    result = explain(sorted((data_directory / "dicom-ct").iterdir())[10], model="vit", out="out")
    (overlay,) = read_explanation_rows(result).overlay
    assert Image.open(result.folder / overlay).size == (512, 512)
