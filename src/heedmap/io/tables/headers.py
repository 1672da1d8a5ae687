"""Classification of columns by their names, ignoring letter case and separators."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

_ID_WORDS = "id|uid|no|nr|num|number|index|idx|code|barcode|key"
_PATIENT_WORDS = "patient|subject|participant"
_ENTITY_WORDS = (
    f"{_PATIENT_WORDS}|case|study|series|sop|instance|image|img|slide|wsi|scan|exam|sample|dicom|bag"
    "|record|accession|folder|file|path"
)
_METADATA_WORDS = (
    "age|sex|gender|male|female|race|ethnicity|birth|dob|date|time|year|weight|height|width|bmi"
    "|view|position|projection|frontal|lateral|laterality|side|left|right|portable|supine"
    "|site|cent(?:er|re)|hospital|institution|source|cohort|batch|scanner|vendor|manufacturer"
    "|modality|contrast|stain|magnification|reader|rater|annotator|radiologist|followup"
    "|split|fold|(?:sub|data)?set|partition|train(?:ing)?|test|val(?:id(?:ation)?)?|holdout"
    "|note|comment|remark|report|description|(?:in|ex)cluded?|reviewed|verified|checked|consent"
    "|qc|quality|smok(?:er|ing)|inpatient|outpatient"
)
_QUALIFIER_WORDS = f"{_ENTITY_WORDS}|{_ID_WORDS}|is|has|in|of|at|with|name|type|group|status|ok"

_ID = re.compile(rf"(?:{_ENTITY_WORDS})+s?(?:{_ID_WORDS}|name)*|u?id|pid|mrn|name|barcode")
_PATIENT = re.compile(
    rf"(?:case|anon|bcr)?(?:{_PATIENT_WORDS}|pat|pt|u?subj)(?:{_ID_WORDS})?|pid|mrn"
)
_CASE = re.compile(rf"(?:cases)?case(?:submitter)?(?:{_ID_WORDS})?|casessubmitterid")
_STUDY = re.compile(rf"(?:study|exam)(?:instance)?(?:{_ID_WORDS})")
_BAG = re.compile(rf"(?:bag|case|study|exam|scan|sample)(?:instance)?(?:{_ID_WORDS}|name)?|id")
_SEPARATOR = r"[\s_\-./()\[\]:#]"
_SITE = re.compile(rf"(?:site|hospital|cent(?:er|re)|institution)(?:{_ID_WORDS}|name)?")
_PRIVATE = re.compile(rf"accession.*|.*birth.*|dob|mrn|(?:{_PATIENT_WORDS})?s?name")
_METADATA = re.compile(
    rf"(?:{_QUALIFIER_WORDS})*(?:{_METADATA_WORDS})s?(?:(?:{_METADATA_WORDS})s?|{_QUALIFIER_WORDS}|\d)*|(?:is)?(?:ap|pa)+(?:view)?"
)
_LABEL = re.compile(r"(?:finding|class|true|gt)?labels?|targets?|class(?:name|id)?|groundtruth")
_DIAGNOSIS = re.compile(
    r".*(?:label|finding|diagnos[ie]|class|subtype|categor(?:y|ie)|patholog(?:y|ie)|disease"
    r"|condition|abnormalit(?:y|ie)|grade|histology)(?:e?s|name)?|dx"
)
_SPLIT = re.compile(r"(?:data)?(?:split|set)|k?fold\d*|subset|partition")
_EVENT = re.compile(
    r"(?:.*(?:event|status|censor(?:ed|ship|ing)?|cnsr)|(?:is|has)?(?:dead|died|death|deceased|relapsed?"
    r"|recurre(?:d|nce)|progress(?:ed|ion))|os|pf[si]|df[si]|dss|rfs|e)(?:observed|flag)?"
)
_DURATION = re.compile(
    r"(?!.*(?:age|birth|study|scan|series|acquisition|exposure|echo|repetition))"
    r"(?:.*(?:time|days|weeks|months|years|duration|survival).*|t|followup|aval)"
)
_CENSORING = re.compile(
    r".*(?:censor|cnsr|1=(?:alive|living)|(?:alive|living)=1).*|.*cens(?:flag|ind|status|\d*)"
    r"|(?!.*(?:dead|death|died|deceased)).*(?:alive|living|survived|survivor).*|.*free(?:flag)?"
)
_CHECKBOX = re.compile(r"(.*?)\s*\(choice=(.*)\)|(.+?)___\w+")
_ANNOTATOR = re.compile(
    rf"(?:rad(?:iologist)?|reader|rater|annot(?:ator|ation)|b?box)(?:{_ID_WORDS})?"
)
_ROLE = re.compile(r"role|sequence|view(?:position)?|projection")
# One-hot columns such as `site_B` are recognized by their first word.
_ONE_HOT_PREFIXES = {
    "sex",
    "gender",
    "race",
    "ethnicity",
    "view",
    "site",
    "scanner",
    "vendor",
    "hospital",
}
_MAX_NAME_LENGTH = 60

UNNAMED_COLUMN_PREFIX = "unnamed column"


def normalize_name(name: str) -> str:
    """Return `name` in lower case and without separators, except for significant ones.

    A separator between two digits and a trailing minus sign are preserved, so "T1-2" differs from
    "T12", and "ER-" from "ER".
    """
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    words = re.split(rf"(?<=\d){_SEPARATOR}+(?=\d)", text)
    suffix = "-" if text.endswith("-") else ""
    return " ".join(map(strip_separators, words)) + suffix


def match_names(
    names: Iterable[str], candidates: Iterable[str], key: Callable[[str], str] = normalize_name
) -> dict[str, str]:
    """Map each of `names` that has a match to its candidate.

    An identical candidate always matches. Otherwise a name matches the only candidate that has its
    `key` and is not itself among `names`.
    """
    unique_names = dict.fromkeys(names)
    unique_candidates = dict.fromkeys(candidates)
    candidates_by_key = defaultdict(list)
    for candidate in unique_candidates.keys() - unique_names.keys():
        candidates_by_key[key(candidate)].append(candidate)
    matches_by_name = {
        name: [name] if name in unique_candidates else candidates_by_key[key(name)]
        for name in unique_names
    }
    return {name: matches[0] for name, matches in matches_by_name.items() if len(matches) == 1}


def strip_separators(name: str) -> str:
    """Return `name` in lower case without spaces, hyphens or other separators."""
    return re.sub(_SEPARATOR, "", unicodedata.normalize("NFKC", name).casefold())


def split_checkbox_name(name: str) -> tuple[str, str]:
    """Return the field and the choice's label, if any, of a REDCap checkbox; else `name` and ""."""
    match = _CHECKBOX.fullmatch(name)
    return (match[1] or match[3] or "", match[2] or "") if match else (name, "")


def is_id(name: str) -> bool:
    """Return whether the column may identify a case, a file or a patient."""
    if is_file(name) or is_patient(name) or _match_name(_ID, name):
        return True
    return _get_last_word(name) in ("id", "uid") and not is_metadata(name) and not is_label(name)


def is_file(name: str) -> bool:
    return (
        is_path(name)
        or _get_last_word(name) == "file"
        or strip_separators(name).endswith("filename")
    )


def is_path(name: str) -> bool:
    return _get_last_word(name) in ("path", "paths", "filepath", "imagepath", "slidepath")


def is_patient(name: str) -> bool:
    return _match_name(_PATIENT, name)


def is_case(name: str) -> bool:
    """Return whether `name` is a variant of `case_id`, which in pathology is the patient."""
    return _match_name(_CASE, name)


def is_study(name: str) -> bool:
    return _match_name(_STUDY, name)


def is_site(name: str) -> bool:
    return _match_name(_SITE, name)


def is_bag(name: str) -> bool:
    """Return whether the column identifies a group of files below the patient level."""
    return _match_name(_BAG, name)


def is_private(name: str) -> bool:
    """Return whether the column holds identifying data, which messages must not quote."""
    return _match_name(_PRIVATE, name)


def is_metadata(name: str) -> bool:
    """Return whether the full name denotes patient or scan metadata.

    "Lateral" does, and "Lateral tear" does not.
    """
    field, _ = split_checkbox_name(name)
    if strip_separators(field) in _ONE_HOT_PREFIXES - {"site"}:  # A lesion's site can be a label.
        return True
    words = split_words(name)
    return _match_name(_METADATA, name) or (len(words) == 2 and words[0] in _ONE_HOT_PREFIXES)


def is_label(name: str) -> bool:
    """Return whether `name` explicitly denotes the label, as `label` and `target` do."""
    return _match_name(_LABEL, name)


def is_diagnosis(name: str) -> bool:
    """Return whether `name` suggests a label, as `diagnosis` and `subtype` do."""
    return is_label(name) or _match_name(_DIAGNOSIS, name)


def is_event(name: str) -> bool:
    return _match_name(_EVENT, name)


def is_censoring(name: str) -> bool:
    """Return whether 1 in the column may mean that no event occurred, as in `CNSR` or `alive`."""
    return _CENSORING.fullmatch(strip_separators(name)) is not None


def is_duration(name: str) -> bool:
    return _match_name(_DURATION, name)


def is_role(name: str) -> bool:
    """Return whether the column gives each file's role, such as its view or MR sequence."""
    return _match_name(_ROLE, name)


def is_annotator(name: str) -> bool:
    """Return whether the column identifies a box or its annotator."""
    return _match_name(_ANNOTATOR, name)


def is_split(name: str) -> bool:
    return _match_name(_SPLIT, name)


def is_unnamed(name: str) -> bool:
    return name.casefold().startswith((UNNAMED_COLUMN_PREFIX, "unnamed:"))


def _match_name(pattern: re.Pattern[str], name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and pattern.fullmatch(strip_separators(name)) is not None


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _get_last_word(name: str) -> str:
    return "".join(split_words(name)[-1:])
