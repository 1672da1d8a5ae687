"""Loads a network that outputs feature maps, from a model name or a torch module."""
