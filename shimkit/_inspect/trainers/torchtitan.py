"""A folder of `torch.distributed.checkpoint`. torchtitan's has one pickled state for each rank."""

import re
from pathlib import Path

from shimkit._inspect import inert, loaders, sharded
from shimkit._inspect.checkpoint import EARLIER, Checkpoint, Verdict, ranks_named
from shimkit._inspect.trainers import states
from shimkit._loaders.torchdata_state import is_loader_state
from shimkit._streams.pipeline import State

FILES = (sharded.METADATA, "*.distcp")


def read(folder: Path) -> Checkpoint | None:
    if not sharded.is_sharded(folder):
        return None
    is_titans = bool(re.fullmatch(r"step-\d+", folder.name))
    checkpoint = Checkpoint(folder, "torchtitan" if is_titans else "torch.distributed.checkpoint")
    content = sharded.objects_in(checkpoint, folder)
    if checkpoint.findings:
        return checkpoint
    if is_titans and "train_state" not in content:
        text = "it holds only the weights, as torchtitan's last step does by default."
        checkpoint.find("files", Verdict.FAILS, text, EARLIER)
    elif by_rank := _states_by_rank(content.get("dataloader")):
        checkpoint.kind, checkpoint.step = "torchtitan", content.get("train_state", {}).get("step")
        _judge(checkpoint, by_rank, content["dataloader"].get("world_size", len(by_rank)))
    else:
        states.read(checkpoint, content, sharded.writers_of(folder))
        checkpoint.step = content.get("train_state", {}).get("step", checkpoint.step)
    return checkpoint


def _states_by_rank(saved: object) -> dict[int, State]:
    found = {
        int(match[1]): inert.from_bytes(value)
        for key, value in (saved.items() if isinstance(saved, dict) else ())
        if (match := re.fullmatch(r"dp_rank_(\d+)", str(key))) and isinstance(value, bytes)
    }
    return {rank: found[rank] for rank in sorted(found) if is_loader_state(found[rank])}


def _judge(checkpoint: Checkpoint, by_rank: dict[int, State], ranks: int) -> None:
    for state in by_rank.values():
        loaders.entry_of(checkpoint, state)
    checkpoint.layout.pop("accumulation", None)  # Its loader is not told.
    checkpoint.layout["ranks"] = ranks
    loaders.judge_own_states(checkpoint, dict(by_rank.items()), "")
    if missing := set(range(ranks)) - by_rank.keys():
        text = f"it lacks the position of {ranks_named(missing)}."
        checkpoint.find("ranks", Verdict.FAILS, text, EARLIER)
