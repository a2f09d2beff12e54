"""How every guard says that a shard is empty."""

from collections.abc import Sequence


def describe(
    trainer: str,
    *,
    rank: int,
    world_size: int,
    epoch: int,
    causes: Sequence[str],
    remedies: Sequence[str],
    detail: str = "",
) -> str:
    """Return the message of an `EmptyShardError`."""
    headline = f"{trainer}: empty shard on rank {rank} of {world_size} in epoch {epoch}. {detail}"
    return "\n".join(
        [
            headline.rstrip(),
            "Likely causes:",
            *(f"  - {cause}" for cause in causes),
            "Remedies:",
            *(f"  - {remedy}" for remedy in remedies),
        ]
    )
