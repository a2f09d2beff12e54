"""Collects what shimkit logs."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def shimkit_log(name: str = "shimkit") -> Iterator[list[str]]:
    lines: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            lines.append(record.getMessage())
        return False

    logger = logging.getLogger(name)
    logger.addFilter(keep)
    try:
        yield lines
    finally:
        logger.removeFilter(keep)
