"""Patches for torchdata."""
