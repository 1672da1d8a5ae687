"""Metrics, confidence intervals, localization, model comparison and the audit."""
