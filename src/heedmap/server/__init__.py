"""The local web server of `heedmap app`: uploads for a model, and slide tiles for results."""
