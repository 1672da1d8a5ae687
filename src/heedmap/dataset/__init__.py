"""The dataset: its cases, patients, targets and splits."""
