import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heedmap.data.case import Case
from heedmap.dataset.manifest import Manifest
from heedmap.tasks import MultiClassTask, MultiLabelTask
from heedmap.training.calibration import fit_calibration
from heedmap.training.splits import assign_folds, build_fold_plans


@given(st.integers(0, 1000), st.integers(1, 6), st.booleans())
def test_build_fold_plans_keeps_patients_disjoint_across_splits(
    seed, fold_count, has_shared_encoder
):
    generator = np.random.default_rng(seed)
    patient_indices = generator.integers(40, size=120)
    labels = (generator.random((120, 3)) < 0.3).astype(float)
    manifest = Manifest(
        [Case(str(index), ()) for index in range(120)],
        task=MultiLabelTask(tuple("abc")),
        targets=labels,
        patient_indices=patient_indices,
        patient_names=[],
        sites=[],
    )
    plans = build_fold_plans(
        manifest,
        fold_count=fold_count,
        member_count=4,
        seed=seed,
        has_shared_encoder=has_shared_encoder,
    )
    if fold_count > 1:
        assert sorted(np.concatenate([plan.test_indices for plan in plans])) == list(range(120))
    for plan in plans:
        assert not set(patient_indices[plan.test_indices]) & set(
            patient_indices[plan.development_mask]
        )
        train_patients = set(patient_indices[plan.train_mask.any(1)])
        validation_patients = set(patient_indices[plan.member_validation_mask.any(1)])
        assert not (has_shared_encoder and train_patients & validation_patients)
        for train_mask, validation_mask in zip(
            plan.train_mask.T, plan.member_validation_mask.T, strict=True
        ):
            assert validation_mask.any()
            assert not set(patient_indices[train_mask]) & set(patient_indices[validation_mask])


@given(st.integers(0, 1000))
def test_assign_folds_puts_rare_finding_in_every_fold(seed):
    generator = np.random.default_rng(seed)
    labels = np.stack([generator.random(60) < 0.5, generator.permutation(60) < 5], axis=1)
    fold_indices = assign_folds(
        MultiLabelTask(("a", "b")).compute_strata(labels), np.arange(60), 5, seed
    )
    assert sorted(fold_indices[labels[:, 1]]) == [0, 1, 2, 3, 4]
    assert np.ptp(np.bincount(fold_indices)) <= 2


@pytest.mark.parametrize("is_exclusive", [False, True])
def test_fit_calibration_recovers_true_probabilities(is_exclusive):
    torch.manual_seed(0)
    pooled_scores, bias = torch.randn(20_000, 3) * 3 + 2, torch.tensor([-1.0, -2.0, 0.0])

    def compute_probabilities(gain, offset):
        logits = bias + gain * pooled_scores + offset
        return logits.softmax(1) if is_exclusive else logits.sigmoid()

    expected = compute_probabilities(torch.tensor([0.3, 0.5, 0.8]), torch.tensor([-1.0, 0.0, -2.0]))
    labels = (
        torch.distributions.OneHotCategorical(expected).sample()
        if is_exclusive
        else expected.bernoulli()
    )
    labels[:500] = torch.nan
    task = (MultiClassTask if is_exclusive else MultiLabelTask)(tuple("abc"))
    empty_design = pooled_scores[:, :0].double()
    gain, offset, _ = fit_calibration(
        task, pooled_scores, labels, bias, empty_design, torch.zeros(0, 3)
    )
    actual = compute_probabilities(gain, offset)
    assert (actual - expected).abs().mean() < 0.01
