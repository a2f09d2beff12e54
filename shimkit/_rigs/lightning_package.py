"""Imports Lightning under whichever of its package names is installed."""

from importlib import import_module, util
from typing import Any


def import_trainer() -> Any:
    name = "lightning.pytorch" if util.find_spec("lightning") else "pytorch_lightning"
    return import_module(name)


def import_fabric() -> Any:
    return import_module("lightning.fabric" if util.find_spec("lightning") else "lightning_fabric")
