"""The exception classes that users catch."""


class ShimkitWarning(UserWarning):
    """Something needs attention but the job can go on. Raised under `SHIMKIT_STRICT`."""

    __module__ = "shimkit"


class EmptyShardError(ValueError):
    """A rank has run out of samples, so the job cannot finish or would train nothing."""

    __module__ = "shimkit"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
