"""Patches for torchtitan."""
