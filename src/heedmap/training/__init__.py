"""Training and calibration of a model's folds from a cohort's bags and labels."""
