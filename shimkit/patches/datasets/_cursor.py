"""Datasets that shimkit 0.1.0 pickled in mid-pass name this class, at this path."""

from shimkit._streams.cursor import Mark

__all__ = ["Mark"]
