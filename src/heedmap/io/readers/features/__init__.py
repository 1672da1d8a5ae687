"""Reading of precomputed feature files."""
