"""What a resume says. Each message names the patch that it comes from."""

import logging

from shimkit._core.settings import warn_once


def warn_of_rows(patch_id: str, message: str) -> None:
    """Say that rows may be lost or repeated. In strict mode, that stops the job."""
    warn_once(f"{message} ({patch_id})")


def log(patch_id: str, message: str) -> None:
    """Say something that costs no row. It shows without any set-up of logging."""
    logging.getLogger("shimkit").warning("%s (%s)", message, patch_id)
