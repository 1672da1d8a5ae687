"""Recognition of the text that clinical databases export instead of a missing value."""

import re

_NEGATED_WORDS = (
    "available|applicable|reported|recorded|documented|specified|stated|provided|given|known|asked"
    "|collected|obtained|submitted|done|performed|tested|measured|examined|determined"
    "|evalua(?:ted|ble)|assess(?:ed|able)|allowed to collect"
)
_PLACEHOLDER = "|".join(
    [
        rf"(?:data )?(?:not|cannot be) ?(?:{_NEGATED_WORDS})",
        "(?:asked but )?unknown|unavailable|unspecified|unreported|pending",
        "no (?:data|information)|missing(?: data| value)?|na",
        "unk|nask|asku|navu",  # HL7 null flavors, which REDCap and CDISC use.
        r"\[(?:not [a-z ]+|discrepancy|completed)]",  # TCGA.
        r"'?-{2,}|\?+",  # The GDC writes '--.
        r"\.[a-z]|#null!",  # SAS, Stata and SPSS.
    ]
)
# A placeholder may be in brackets, or have its code appended, as in REDCap's "Not asked (NASK)".
_DECORATED_PLACEHOLDER = re.compile(rf"[\[(<]?(?:{_PLACEHOLDER})[\])>.]?(?: \([a-z]+\))?")
_SEPARATOR = re.compile(r" ?[/|,;] ?| or ")


def is_placeholder(text: str) -> bool:
    """Return whether `text`, a result of `normalize_cell`, consists only of placeholders."""
    items = _SEPARATOR.split(text.replace("_", " ").replace("n/a", "na"))
    return all(map(_DECORATED_PLACEHOLDER.fullmatch, items))
