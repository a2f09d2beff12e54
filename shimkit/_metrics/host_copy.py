"""Reads a small tensor without a device sync of our own."""

from collections.abc import Callable
from typing import Any


def start_host_copy(tensor: Any) -> Callable[[], Any]:
    """Start copying a tensor to the host, and return a function that gives it as a NumPy array.

    Call that only after upstream has fetched a number of its own, which waits for the copy too.
    """
    read: Callable[[], Any] = tensor.to("cpu", non_blocking=True).numpy
    return read
