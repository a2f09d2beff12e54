"""A folder that verl has written: one loader state for PPO, and one for each rank for SFT."""

import re
from pathlib import Path

from shimkit._inspect import loaders
from shimkit._inspect.checkpoint import EARLIER, Checkpoint, Verdict, ranks_named
from shimkit._loaders.torchdata_state import is_loader_state

_LATEST = "latest_checkpointed_iteration.txt"
_SHARDS = "*_world_size_*_rank_*.pt"
ROLES = ("actor", "critic")
FILES = ("data.pt", "data_*.pt", _SHARDS)


def read(folder: Path) -> Checkpoint | None:
    """verl itself takes the step from the folder's name."""
    if not (name := re.fullmatch(r"global_step_(\d+)", folder.name)):
        return None
    checkpoint = Checkpoint(folder, "verl", int(name[1]))
    _check_shards(checkpoint)
    if (folder / "data.pt").exists() and not (folder / "actor").is_dir():
        checkpoint.fail(folder / "actor", "is missing. max_actor_ckpt_to_keep removes old ones")
    matches = (re.fullmatch(r"data(?:_(\d+))?\.pt", file.name) for file in folder.iterdir())
    files = {int(each[1] or 0): folder / each[0] for each in matches if each}
    saved = {rank: checkpoint.load(files[rank]) for rank in sorted(files)}
    if states := {rank: each for rank, each in saved.items() if is_loader_state(each)}:
        checkpoint.layout["ranks"] = max(files) + 1
        loaders.judge_own_states(checkpoint, dict(states.items()), "")
    elif any(saved.values()):
        text = "its loader has saved a state that shimkit cannot judge."
        checkpoint.find("position", Verdict.UNPROVEN, text)
    if missing := set(range(max(files, default=0) + 1)) - files.keys():
        text = f"it lacks the loader's state of {ranks_named(missing)}, and verl only logs that."
        checkpoint.find("position", Verdict.STARTS_OVER, text, EARLIER)
    latest = folder.parent / _LATEST
    finished = latest.read_text(errors="replace").strip() if latest.is_file() else ""
    if finished.isdecimal() and int(finished) < int(name[1]):
        text = f"{_LATEST} names step {finished}, so this save may not have finished."
        checkpoint.find("files", Verdict.UNPROVEN, text, f"resume_mode=auto takes step {finished}.")
    elif not (finished.isdecimal() and (folder.parent / f"global_step_{finished}").is_dir()):
        text = f"no {_LATEST} beside it names a checkpoint, so only resume_from_path finds it."
        checkpoint.find("files", Verdict.EXACT, text)
    return checkpoint


def _check_shards(checkpoint: Checkpoint) -> None:
    patterns = (_SHARDS, f"*/{_SHARDS}")
    checkpoint.check_files(patterns)
    files = [file for each in patterns for file in checkpoint.path.glob(each)]
    matches = [(file, re.fullmatch(r"(.*_size_(\d+)_rank_)\d+\.pt", file.name)) for file in files]
    sets = {(file.parent, each[1], int(each[2])) for file, each in matches if each}
    for parent, stem, ranks in sorted(sets):
        missing = (f for rank in range(ranks) if not (f := parent / f"{stem}{rank}.pt").exists())
        if file := next(missing, None):
            checkpoint.fail(file, "is missing, unless it lies on another node's disk")
