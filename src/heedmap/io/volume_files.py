"""The registered formats that store one volume and its affine, and so can store a mask."""

from heedmap.io.readers.volume import VolumeReader
from heedmap.io.registry import READERS

VOLUME_READERS = [reader for reader in READERS.values() if isinstance(reader, VolumeReader)]
VOLUME_SUFFIXES = tuple(suffix for reader in VOLUME_READERS for suffix in reader.suffixes)
