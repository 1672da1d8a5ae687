"""Presentation: the HTML report, terminal summaries, and figures for notebooks and papers."""
