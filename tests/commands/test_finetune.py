import os
import subprocess
import sys

import cv2
import pytest
import torch
from safetensors.torch import load_file

import heedmap
from heedmap.dataset.synthetic import write_cohort, write_label_tables
from heedmap.encoders.encoder import Encoder
from heedmap.training.trainer import Trainer
from tests.cohorts import FAST_ENCODER_OPTIONS

pytestmark = pytest.mark.slow


def test_finetune_updates_encoder_and_stores_it_in_model(radiographs, tmp_path):
    model = heedmap.train(
        radiographs / "images",
        labels=radiographs / "labels.csv",
        out=tmp_path / "run",
        finetune=True,
        epochs=3,
        **FAST_ENCODER_OPTIONS,
    )
    finetuned_state = load_file(model.finetuned_encoder_paths[0])
    pretrained_state = Encoder.from_spec(model.intake.encoder).backbone.module.state_dict()
    key = "encoder.layer.0.mlp.fc1.weight"
    assert not torch.equal(finetuned_state[key], pretrained_state[key])
    validation = heedmap.Results(model.validation)
    assert 8 <= len(validation) <= 12
    assert validation.metrics["mean"]["auroc"]["value"] > 0.9
    heedmap.cache(clear=True)
    case_id = next(iter(validation))
    path = radiographs / "images" / f"{case_id}.png"
    case = heedmap.predict(model.folder, path, out=tmp_path / "results")[case_id]
    assert case.where.logit == pytest.approx(validation[case_id].where.logit, abs=0.02)
    module = model.module()
    pixels = module.pixels(cv2.imread(path, cv2.IMREAD_GRAYSCALE))
    assert module(pixels)[0].tolist() == pytest.approx(case.where.logit.tolist(), rel=0.1)


def test_finetune_trains_one_encoder_per_fold_on_volumes(tmp_path):
    write_label_tables(write_cohort(tmp_path / "scans", scan_count=12, seed=0), tmp_path)
    options = {"finetune": True, "folds": 2, "epochs": 1, "layer": 1, "size": 56}
    model = heedmap.train(
        tmp_path / "scans", labels=tmp_path / "labels.csv", out=tmp_path / "run", **options
    )
    assert len(model.finetuned_encoder_paths) == 2
    results = heedmap.predict(model, tmp_path / "scans", out=tmp_path / "results")
    assert {case.where.map.shape[1:] for case in results.values()} == {(4, 4, 2)}


def test_distributed_finetune_writes_one_model_and_scores_each_case_once(radiographs, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--master-port=29617", "-m", "heedmap"]
    command += ["train", radiographs / "images", "--labels", radiographs / "labels.csv"]
    command += ["--out", tmp_path / "run"]
    command += ["--finetune", "--epochs=1", "--layer=3", "--size=112", "--device=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(command, check=True, env=environment, timeout=300)
    results = heedmap.Results(tmp_path / "run")
    assert results.predictions["case"].is_unique
    assert results.metrics["mean"]["auroc"]["value"] > 0.9


def test_finetune_keeps_pretrained_encoder_if_validation_degrades(radiographs, monkeypatch):
    update_weights = Trainer._update_weights

    def update_and_zero_weights(trainer, *args, **kwargs):
        update_weights(trainer, *args, **kwargs)
        if trainer.is_finetuning:
            for weight in trainer.averaged_weights:
                weight.zero_()

    monkeypatch.setattr(Trainer, "_update_weights", update_and_zero_weights)
    model = heedmap.train(
        radiographs / "images",
        labels=radiographs / "labels.csv",
        boxes=radiographs / "boxes.csv",
        finetune=True,
        epochs=1,
        **FAST_ENCODER_OPTIONS,
    )
    assert heedmap.Results(model.validation).metrics["mean"]["auroc"]["value"] > 0.9
