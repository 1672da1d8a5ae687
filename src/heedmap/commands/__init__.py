"""One module per command, each a short sequence of stages."""
