"""Patches for resuming a `datasets.IterableDataset`."""
