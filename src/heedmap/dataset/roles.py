"""Inference of each source's role, such as T1 or MLO, from its series, table row or file name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from heedmap.data.case import Case, Source

_MAX_ROLE_COUNT = 8
_MIN_CASE_FRACTION = 0.2  # A role must occur in this fraction of the multi-source cases.
_MIN_SOURCE_FRACTION = 0.9  # The roles must cover this fraction of those cases' sources.


def infer_common_roles(cases: Sequence[Case]) -> list[str]:
    """Return the roles that recur across multi-source cases, most frequent first, or none."""
    multi_source_cases = [
        case for case in cases if len(case.sources) > 1 and case.kind in ("image", "volume")
    ]
    names = [name for case in multi_source_cases for name in _list_role_candidates(case)]
    spellings = {name.casefold(): name for name in reversed(names)}
    counts = Counter(name.casefold() for name in names)
    roles = [
        spellings[key]
        for key, count in counts.most_common()
        if count >= _MIN_CASE_FRACTION * len(multi_source_cases)
        and (multi_source_cases[0].kind == "volume" or not key.isdecimal())
    ]
    covered_count = sum(counts[role.casefold()] for role in roles)
    has_enough_coverage = covered_count >= _MIN_SOURCE_FRACTION * len(names)
    return roles if 1 < len(roles) <= _MAX_ROLE_COUNT and has_enough_coverage else []


def assign_roles(case: Case, roles: Sequence[str]) -> Case:
    """Assign each source the longest of `roles` that it mentions, and sort the sources by role."""
    if not roles:
        return case
    ranks_by_role = {role: rank for rank, role in enumerate(roles)}
    sources = [_assign_source_role(source, roles) for source in case.sources]
    sources.sort(key=lambda source: ranks_by_role.get(source.role, len(roles)))
    return replace(case, sources=tuple(sources))


def _assign_source_role(source: Source, roles: Sequence[str]) -> Source:
    for text in (source.role, source.name.rpartition("/")[2], source.name):
        phrase = _normalize_phrase(text)
        if matching_roles := [role for role in roles if _normalize_phrase(role) in phrase]:
            return replace(source, role=max(matching_roles, key=len))
    return source


def _normalize_phrase(text: str) -> str:
    """Return the case-folded words of `text` between spaces, so that `in` matches full words."""
    return f" {' '.join(_split_words(text))} ".casefold()


def _list_role_candidates(case: Case) -> list[str]:
    """Return each source's explicit role, or else its name without the common prefix and suffix."""
    if all(source.role for source in case.sources):
        return [source.role for source in case.sources]
    word_lists = [_split_words(source.name) for source in case.sources]
    min_length = min(map(len, word_lists))
    prefix_length = min(_count_common_prefix_words(word_lists), min_length - 1)
    reversed_lists = [words[::-1] for words in word_lists]
    suffix_length = min(_count_common_prefix_words(reversed_lists), min_length - prefix_length - 1)
    return ["_".join(words[prefix_length : len(words) - suffix_length]) for words in word_lists]


def _count_common_prefix_words(word_lists: Sequence[list[str]]) -> int:
    return len([*takewhile(lambda words: len(set(words)) == 1, zip(*word_lists, strict=False))])


def _split_words(name: str) -> list[str]:
    return re.findall(r"(?:[^\W_]|[+*:])+", name) or [name]
