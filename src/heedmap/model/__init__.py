"""A trained model: an ensemble of calibrated heads, with its input specification."""
