"""Size limits. Input that exceeds them is rejected."""

MAX_CASES = 1_000_000
MAX_INSTANCES = 500_000
MAX_FINDINGS = 100
MAX_PIXELS = 200_000_000
MAX_SLICES = 5_000
MAX_TOKENS = 4_097
MAX_UPLOAD_BYTES = 20 * 10**9
MAX_UPLOAD_FILES = 50_000

MIN_GROUP_SIZE = 3
"""The fewest patients from whom a model may store a covariate's category or statistic."""
