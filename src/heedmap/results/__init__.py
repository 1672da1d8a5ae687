"""The results directory: stored predictions, evidence and ground truth."""
