"""The encoding pipeline and its feature cache."""
