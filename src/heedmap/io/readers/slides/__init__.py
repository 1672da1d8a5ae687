"""Reading of whole-slide images as tissue tiles."""
