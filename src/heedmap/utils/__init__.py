"""Domain-independent helpers for errors, limits, files, text, devices and concurrency."""
