"""Where Lightning keeps what `self.log` is given, under both of its package names."""

from collections.abc import Callable

from shimkit.patching import Patch, Upstream

RESULTS = "trainer.connectors.logger_connector.result"


def wraps_in_both_packages(
    patch: Patch,
    module: str,
    attribute: str,
    *,
    outside: tuple[str, ...] = (),
    inside: tuple[str, ...] = (),
) -> Callable[[Upstream], Upstream]:
    def declare(fix: Upstream) -> Upstream:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patch.wraps(f"{package}.{module}", attribute, outside=outside, inside=inside)(fix)
        return fix

    return declare
