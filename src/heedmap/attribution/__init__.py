"""Attribution heatmaps for Vision Transformers."""
