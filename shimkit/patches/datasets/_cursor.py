"""Datasets that shimkit 0.1.0 pickled in mid-pass name a subclass of `dict` at this path."""

Mark = dict
