"""`paper/methods.md` describes the settings that training used."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import heedmap
from heedmap.training.trainer import Trainer
from heedmap.utils.text import escape_markdown, to_single_line
from tests.cohorts import FAST_TRAINING_OPTIONS, create_patient_bags, write_bags

pytestmark = pytest.mark.slow


def read_methods(model):
    return (model.validation / "paper/methods.md").read_text()


def test_methods_state_trainer_hyperparameters(tmp_path, monkeypatch):
    trainers = []
    run_training = Trainer.run_training

    def record_and_train(self, checkpoint):
        trainers.append(self)
        return run_training(self, checkpoint)

    monkeypatch.setattr(Trainer, "run_training", record_and_train)
    labels = write_bags(tmp_path, 24, feature_dim=128)
    text = read_methods(heedmap.train(tmp_path / "bags", labels=labels, **FAST_TRAINING_OPTIONS))
    (trainer,) = trainers
    for expected in (
        "binary cross-entropy",
        f"learning rate {trainer.learning_rates[0]:.2g} ",
        f"weight decay {trainer.optimizer.param_groups[0]['weight_decay']},",
        f"dropout {trainer.head.dropout},",
        f"batch size {trainer.batch_size},",
        f"{trainer.epoch_count} epochs ({trainer.step} steps)",
        "probabilistic smooth attention",
        "had weight 0.015",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "smoothing was disabled, since the instances had no coordinates"),
        ({"smoothing": 0, "covariance": "zero"}, "deterministic attention"),
        ({"pooling": "mean"}, "by their mean. Spatial smoothing was disabled."),
    ],
)
def test_methods_state_when_smoothing_is_disabled(options, expected):
    bags, labels = create_patient_bags(12)
    text = read_methods(heedmap.train(bags, labels=labels, **FAST_TRAINING_OPTIONS, **options))
    paragraph = text.splitlines()[0]
    assert expected in paragraph and "smooth attention" not in paragraph


def test_methods_render_names_literally():
    bags, labels = create_patient_bags(12)
    name = "<b>*x*</b> [a](b)"
    model = heedmap.train(
        bags, labels=labels.rename(columns={"mass": name}), **FAST_TRAINING_OPTIONS
    )
    rendered = MarkdownIt().render(read_methods(model))
    assert html.escape(name) in rendered and not re.search("<b>|<em>|<a ", rendered)


@given(st.text("ab1_*`[]()<>&#;!~\\ \n", max_size=12))
def test_escape_markdown_round_trips(name):
    text = f"a {name} b"
    actual = MarkdownIt("commonmark").enable("strikethrough").renderInline(escape_markdown(text))
    assert actual == html.escape(to_single_line(text))
