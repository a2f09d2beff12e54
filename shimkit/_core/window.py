"""Which releases a patch is for."""

import functools
from typing import Literal, NamedTuple

from packaging.version import InvalidVersion, Version

Placement = Literal["before", "inside", "after", "unsure"]


class Window(NamedTuple):
    """The releases from `first` to `last`. Both `last` and `fixed` stay empty until upstream's fix.

    `fault_is_older` says that `first` is where the patch starts, and not where the fault does;
    `fault_since` is where the fault does, if that is known. Likewise, a `last` without a `fixed` is
    where the patch ends, and not the fault.
    """

    first: str
    last: str = ""
    fixed: str = ""
    fault_is_older: bool = False
    fault_since: str = ""

    def check(self) -> None:
        """Raise now for what could not be compared with a version later."""
        for release in (self.first, *filter(None, (self.last, self.fixed, self.fault_since))):
            try:
                Version(release)
            except (InvalidVersion, TypeError):
                raise ValueError(
                    f"a window takes releases such as '4.0', not {release!r}"
                ) from None

    def may_have_fault_before(self, version: str | None) -> bool:
        """Say whether a release from before the window may have the fault all the same."""
        if self.fault_since:
            return Window(self.fault_since).place(version, "") != "before"
        return self.fault_is_older

    @functools.cache  # noqa: B019 - there are few windows, and each switch asks them all again
    def place(self, version: str | None, tested: str) -> Placement:
        """Say where `version` falls; `unsure` where the number alone cannot tell."""
        parsed = parse(version)
        if parsed is None:
            return "unsure"
        release = Version(parsed.base_version)
        if release < Version(self.first):
            return "before"
        if self.fixed and Version(parsed.public) >= Version(self.fixed):
            return "after"
        if self.last and not self.fixed and release > Version(self.last):
            return "after"
        # The commits on both sides of a fix carry the same development number.
        if parsed.is_prerelease or parsed.local or is_newer(version, self.last or tested):
            return "unsure"
        return "inside"

    def __str__(self) -> str:
        if self.fixed and not self.last:
            return f"{self.first} up to {self.fixed}"
        if self.first == "0":
            return f"up to {self.last}" if self.last else "of any release"
        if not self.last:
            return f"{self.first} and later"
        return self.first if self.first == self.last else f"{self.first} to {self.last}"


def parse(version: str | None) -> Version | None:
    """Return None for a version that says nothing, such as `main` or `0.0.0+unknown`."""
    try:
        parsed = Version(version or "")
    except InvalidVersion:
        return None
    return parsed if any(parsed.release) else None


def is_newer(version: str | None, tested: str) -> bool:
    parsed = parse(version)
    return parsed is not None and bool(tested) and Version(parsed.base_version) > Version(tested)
