"""Transfers and synchronizations that would stall a GPU, counted on a CPU with a GPU's budget."""

from collections import Counter

import pytest
import torch

import heedmap
from heedmap.features.bag_store import BagStore
from heedmap.model import inference
from heedmap.nn.bag_layout import BagLayout
from heedmap.training import batch_loader
from heedmap.training.trainer import Trainer
from heedmap.utils import devices
from tests.cohorts import save_table, write_bags

pytestmark = pytest.mark.slow

GPU_BUDGET = devices.DeviceBudget(
    max_rows=2**17,
    max_scores=2**26,
    max_samples=2**26,
    max_cache_bytes=2**30,
    reader_thread_count=4,
)


@pytest.fixture
def record_operations(monkeypatch):
    counts = Counter()

    def count_calls(owner, name, kind):
        original = getattr(owner, name)

        def call_and_count(*args, **kwargs):
            counts[kind(*args) if callable(kind) else kind] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, call_and_count)

    def classify_transfer(tensor, target=None, *_):
        if not isinstance(target, torch.device):
            return "casts"
        return "features sent" if tensor.shape[-1:] == (12,) else "other transfers"

    for name in ("item", "cpu", "tolist", "nonzero", "__bool__", "__float__", "__int__"):
        count_calls(torch.Tensor, name, "synchronizations")
    count_calls(torch.Tensor, "to", classify_transfer)
    count_calls(BagStore, "read_bag", "reads")
    count_calls(BagLayout, "of", "graphs")
    for module in (batch_loader, inference):
        monkeypatch.setattr(module, "compute_device_budget", lambda device: GPU_BUDGET)

    def record_calls(owner, name):
        """Return a list that receives the operation counts of each call of a method."""
        counts_by_call = []
        original = getattr(owner, name)

        def call_and_record(*args):
            counts.clear()
            result = list(original(*args))
            counts_by_call.append(counts.copy())
            return result

        monkeypatch.setattr(owner, name, call_and_record)
        return counts_by_call

    return record_calls


def test_trainer_adds_no_reads_transfers_or_synchronizations_per_epoch(tmp_path, record_operations):
    labels = save_table(write_bags(tmp_path, 64), tmp_path / "labels.csv")
    counts_by_call = record_operations(Trainer, "run_training")
    for epoch_count in (2, 6):
        heedmap.train(tmp_path / "bags", labels=labels, epochs=epoch_count, device="cpu")
    short_run, long_run = counts_by_call
    assert long_run["synchronizations"] == short_run["synchronizations"] > 0
    # 32 more steps of 8 bags. Two threads may both fetch a bag as the first epoch ends.
    for kind in ("features sent", "reads", "graphs"):
        assert long_run[kind] - 8 < short_run[kind] > 0, kind
    # Each step transfers its case indices.
    assert long_run["other transfers"] - short_run["other transfers"] < 2 * 32


def test_predictor_synchronizes_once_per_batch(tmp_path, record_operations):
    labels = save_table(write_bags(tmp_path, 200), tmp_path / "labels.csv")
    model = heedmap.train(tmp_path / "bags", labels=labels, epochs=1, out=tmp_path / "model")
    files = sorted((tmp_path / "bags").iterdir())
    counts_by_call = record_operations(inference.Predictor, "__call__")
    for case_count in (5, 200):
        model.predict(files[:case_count], device="cpu")
    small_batch, large_batch = counts_by_call
    for kind in ("features sent", "other transfers", "synchronizations", "graphs"):
        assert large_batch[kind] == small_batch[kind] > 0, kind
    assert large_batch["reads"] - small_batch["reads"] == 195


def test_choose_device_falls_back_from_unusable_gpu(monkeypatch, caplog):
    def raise_driver_error(*args, **kwargs):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_driver_error)
    monkeypatch.setattr(devices, "_detect_usable_gpus", devices._detect_usable_gpus.__wrapped__)
    assert devices.choose_device(None).type != "cuda"
    assert "too old" in caplog.text
    with pytest.raises(heedmap.HeedmapError, match="too old"):
        devices.choose_device("cuda")
