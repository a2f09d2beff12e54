"""Patches for TRL."""
