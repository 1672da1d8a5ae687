"""`metrics.json`, which other modules use as a plain dict. A model card has a subset of it."""

from typing import Required, TypedDict

from pydantic import ConfigDict, with_config

from heedmap.storage.schemas.base import FORBID_EXTRA_KEYS, Schema


@with_config(FORBID_EXTRA_KEYS)
class Metric(TypedDict, total=False):
    value: Required[float | None]
    low: Required[float | None]
    high: Required[float | None]
    blind: float
    cases: int
    patients: int
    p: float | None


@with_config(FORBID_EXTRA_KEYS)
class RiskGroup(TypedDict):
    patients: int
    events: int
    time: list[float]
    survival: list[float]


@with_config(FORBID_EXTRA_KEYS)
class AbstentionMetrics(TypedDict):
    called: float | None
    error_rate_called: float | None
    error_rate_uncertain: float | None


@with_config(FORBID_EXTRA_KEYS)
class PairedTest(TypedDict):
    metric: str
    difference: float | None
    low: float | None
    high: float | None
    p: float | None


@with_config(FORBID_EXTRA_KEYS)
class Shortcut(TypedDict, total=False):
    trait: str
    finding: Required[str]
    auroc: Required[float]


@with_config(FORBID_EXTRA_KEYS)
class DuplicateGroup(TypedDict):
    cases: list[str]
    labels: list[str]
    conflict: bool


@with_config(FORBID_EXTRA_KEYS)
class SuspectLabel(TypedDict):
    case: str
    finding: str
    label: float
    estimate: float


@with_config(FORBID_EXTRA_KEYS)
class Audit(TypedDict, total=False):
    site_confounding: list[Shortcut]
    shortcuts: list[Shortcut]
    duplicates: list[DuplicateGroup]
    mislabelled: list[SuspectLabel]
    at_chance: list[str]


class _MetricsContainer(Schema):
    """Any key that is not a field is the name of a registered metric."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Metric]


class FindingMetrics(_MetricsContainer):
    positives: int | None = None
    negatives: int | None = None
    events: int | None = None
    known: int | None = None
    beats_chance: bool | None = None
    risk_groups: dict[str, RiskGroup] | None = None
    log_rank_p: float | None = None


class MetricsFile(_MetricsContainer):
    """Keys that do not apply are omitted."""

    cases: int
    patients: int
    findings: dict[str, FindingMetrics]
    mean: dict[str, Metric]
    doubt: AbstentionMetrics | None = None
    confusion: list[list[int]] | None = None
    graded: bool | None = None
    paired: PairedTest | None = None
    in_sample: bool | None = None
    by_column: str | None = None
    by: "dict[str, MetricsFile] | None" = None
    baselines: "dict[str, MetricsFile] | None" = None
    splits: "dict[str, MetricsFile] | None" = None
    unseen_sites: "MetricsFile | None" = None
    audit: Audit | None = None
    notes: list[str] | None = None
