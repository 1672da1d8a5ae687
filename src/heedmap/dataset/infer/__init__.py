"""Heuristics that infer a manifest from an arbitrary label table."""
