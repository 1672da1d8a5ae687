"""Rules that group files into cases, inferred in training and applied to new files.

The rule names are stored in the model, so that prediction needs no table.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from heedmap.data.case import Case, Source
from heedmap.data.specs import ReadingSpec
from heedmap.dataset.infer.lookup import normalize_id
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import escape_surrogates

_TABLE_RULE = "table"


def _get_ancestor_directory(level: int, source: Source) -> str:
    return "/".join(source.name.split("/")[:-level])


def _get_name_prefix(word_count: int, source: Source) -> str:
    name = source.name.rpartition("/")[2]
    prefix_match = re.match(r"[^-_. ]+" + r"[-_. ]+[^-_. ]+" * (word_count - 1), name)
    return prefix_match[0] if prefix_match else name


_RULES: dict[str, Callable[[Source], str]] = {
    **{f"folder {level}": partial(_get_ancestor_directory, level) for level in (1, 2, 3)},
    "study": lambda source: source.study_uid or source.name,
    **{f"words {count}": partial(_get_name_prefix, count) for count in (1, 2, 3, 4)},
}
"""Each maps a source to a case id: an ancestor directory, its DICOM study or its name's prefix."""


def infer_grouping_rule(reading_spec: ReadingSpec, cases: Sequence[Case]) -> ReadingSpec:
    """Return `reading_spec` with the first rule that reproduces `cases`, if a rule is needed."""
    max_source_count = max(len({source.name for source in case.sources}) for case in cases)
    rule = next((name for name in _RULES if _can_reproduce_cases(name, cases)), _TABLE_RULE)
    has_directory_ids = rule.startswith("folder") and any(
        case.id == _RULES[rule](case.sources[0]) for case in cases
    )
    if max_source_count > 1 or has_directory_ids:
        return replace(reading_spec, grouping=rule, max_source_count=max_source_count)
    return reading_spec


def regroup_cases(cases: Sequence[Case], reading_spec: ReadingSpec) -> list[Case]:
    """Group files into cases as in training. Raise HeedmapError if that requires a table."""
    rule = reading_spec.grouping
    if rule is None or len(cases) == 1:
        return list(cases)
    if rule == _TABLE_RULE:
        raise _make_table_required_error("a table defined their grouping")
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(_RULES[rule](case.sources[0]), []).append(case)
    top_level_cases = groups.pop("", [])  # These are directly in the input directory.
    max_source_count = reading_spec.max_source_count
    has_oversized_group = (
        rule.startswith("words") and max(map(len, groups.values())) > 2 * max_source_count
    )
    max_top_level_count = 1 if groups else max_source_count
    if has_oversized_group or (max_source_count > 1 and len(top_level_cases) > max_top_level_count):
        raise _make_table_required_error("these files are named or organized differently")
    if max_source_count > 1 and len(top_level_cases) > 1:
        directory_name = escape_surrogates(top_level_cases[0].sources[0].path.parent.name)
        groups = {directory_name: top_level_cases}
        top_level_cases = []
    merged_cases = [
        Case(case_id, tuple(source for member in members for source in member.sources))
        for case_id, members in groups.items()
    ]
    return sorted(merged_cases + top_level_cases, key=lambda case: case.id)


def _can_reproduce_cases(rule: str, cases: Sequence[Case]) -> bool:
    seen_ids = set()
    for case in cases:
        group_id, *other_ids = {_RULES[rule](source) for source in case.sources}
        # A name prefix that is not the case id may group the files correctly by coincidence.
        is_spurious = rule.startswith("words") and normalize_id(group_id) != normalize_id(case.id)
        unique_sources = {(source.name, source.role) for source in case.sources}
        has_duplicates = len(unique_sources) < len(case.sources)
        if other_ids or not group_id or group_id in seen_ids or is_spurious or has_duplicates:
            return False
        seen_ids.add(group_id)
    return True


def _make_table_required_error(reason: str) -> HeedmapError:
    return HeedmapError(
        f"the model was trained on cases of several files, and {reason}.\n"
        "Pass --table with the columns id and path, or with the table that was used for training."
    )
