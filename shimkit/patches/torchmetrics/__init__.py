"""Patches for torchmetrics."""
