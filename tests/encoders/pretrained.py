"""Saves tiny models in the directory formats of transformers and timm."""

import json

from safetensors.torch import save_file

from tests.attribution.vit_models import FEATURE_DIM, IMAGE_SIZE, PATCH_SIZE

PREPROCESSOR_CONFIG = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 40},
    "do_center_crop": True,
    "crop_size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
    "resample": 3,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.25, 0.3],
}
TINY_TIMM_ARGUMENTS = {
    "img_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "embed_dim": FEATURE_DIM,
    "num_heads": 2,
}


def save_transformers(model, directory, preprocessor_config=PREPROCESSOR_CONFIG, **options):
    model.save_pretrained(directory, **options)
    if preprocessor_config:
        (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return str(directory)


def save_timm(model, directory, **config_overrides):
    preprocessing = {"input_size": [3, IMAGE_SIZE, IMAGE_SIZE], "crop_pct": 0.8}
    pretrained_config = model.pretrained_cfg | preprocessing
    config = {
        "architecture": pretrained_config["architecture"],
        "num_classes": model.num_classes,
        "pretrained_cfg": pretrained_config,
        "model_args": TINY_TIMM_ARGUMENTS | {"depth": 3},
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    save_file(model.state_dict(), directory / "model.safetensors")
    return str(directory)
