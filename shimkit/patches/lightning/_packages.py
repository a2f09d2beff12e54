"""Lightning publishes its trainer, and Fabric, under two package names each."""

from collections.abc import Callable
from typing import Any

from shimkit.patching import Patch, Upstream

TRAINER = ("lightning.pytorch", "pytorch_lightning")
FABRIC = ("lightning.fabric", "lightning_fabric")
RESULTS = "trainer.connectors.logger_connector.result"  # Keeps what `self.log` is given.


def wraps_in(
    packages: tuple[str, ...], patch: Patch, module: str, attribute: str, **options: Any
) -> Callable[[Upstream], Upstream]:
    """Like `patch.wraps`, for a function that is published in several packages."""

    def declare(fix: Upstream) -> Upstream:
        for package in packages:
            patch.wraps(f"{package}.{module}", attribute, **options)(fix)
        return fix

    return declare
