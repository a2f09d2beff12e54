"""The exception classes that users catch."""


class ShimkitWarning(UserWarning):
    """Something needs attention but the job can go on. Raised under `SHIMKIT_STRICT`."""

    __module__ = "shimkit"


class EmptyShardError(ValueError):
    """A rank entered a training epoch with no samples."""

    __module__ = "shimkit"
