"""What a patch file imports, ours and an outside one alike. See docs/packs.md."""

from shimkit._core.patch import Patch, Seen, Upstream
from shimkit._core.registry import is_applied
from shimkit._core.settings import warn_once
from shimkit._core.temporary import temporarily
from shimkit._core.window import Window

__all__ = ["Patch", "Seen", "Upstream", "Window", "is_applied", "temporarily", "warn_once"]
