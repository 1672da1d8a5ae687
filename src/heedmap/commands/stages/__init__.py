"""The stages that commands are composed of."""
