"""Case discovery, and decoding of source files into the frames that an encoder receives."""
