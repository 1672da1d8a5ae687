"""The survival estimators, with lifelines as the reference."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter, NelsonAalenFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index

from heedmap.tasks import SurvivalTask, hazards


@st.composite
def generate_cohort(draw):
    """Generate risks, times and events, with few or many ties in each."""
    generator = np.random.default_rng(draw(st.integers(0, 999)))
    patient_count = draw(st.integers(12, 90))
    risk, times = (
        generator.integers(1, draw(st.sampled_from([4, 999])), patient_count) for _ in range(2)
    )
    events = (generator.random(patient_count) < 0.6).astype(float)
    times[:2], events[:2] = (1, 2), 1
    return risk / 7, times.astype(float), events


@given(generate_cohort())
def test_concordance_index_matches_lifelines_with_and_without_resampling(cohort):
    risk, times, events = cohort
    repeat_counts = np.random.default_rng(0).integers(1, 4, len(risk))
    actual = hazards.compute_concordance_index(
        risk, times, events, np.stack([0 * repeat_counts + 1.0, repeat_counts])
    )
    resample = (values.repeat(repeat_counts) for values in (times, -risk, events))
    expected = [concordance_index(times, -risk, events), concordance_index(*resample)]
    assert actual == pytest.approx(expected)


@given(generate_cohort())
def test_survival_curves_and_log_rank_p_value_match_lifelines(cohort):
    _, times, events = cohort
    unique_times, survival = hazards.compute_kaplan_meier(times, events)
    assert survival == pytest.approx(
        KaplanMeierFitter().fit(times, events).predict(unique_times).values
    )
    hazard = (
        NelsonAalenFitter(nelson_aalen_smoothing=False).fit(times, events).predict(unique_times)
    )
    assert hazards.estimate_cumulative_hazard(times, events, unique_times + 0.5) == pytest.approx(
        hazard.values
    )
    group = np.arange(len(times)) % 2 == 0
    reference_test = logrank_test(times[group], times[~group], events[group], events[~group])
    assert hazards.compute_log_rank_p_value(times, events, group) == pytest.approx(
        reference_test.p_value
    )


def test_calibration_loss_equals_negative_cox_partial_log_likelihood():
    generator = np.random.default_rng(0)
    covariate = generator.normal(size=80)
    frame = pd.DataFrame(
        {
            "x": covariate,
            "t": generator.exponential(np.exp(-covariate)),
            "e": generator.random(80) < 0.7,
        }
    )
    cox_model = CoxPHFitter().fit(frame, "t", "e")
    task = SurvivalTask(("e",), time_column="t")
    loss_targets = task.compute_loss_targets(frame[["t", "e"]].to_numpy(float), np.ones(80, bool))
    loss = task.compute_calibration_loss(
        torch.tensor(covariate * cox_model.params_["x"])[:, None], torch.tensor(loss_targets)
    )
    assert loss.item() == pytest.approx(-cox_model.log_likelihood_)
