"""Patches for SimpleTuner."""
