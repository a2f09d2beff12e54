"""A folder that transformers' `Trainer` has written, or a subclass such as TRL's."""

import glob
import re
import sys
from pathlib import Path
from typing import Any

from shimkit._inspect import loaders, sharded
from shimkit._inspect.checkpoint import (
    FROM_NOW_ON,
    Checkpoint,
    RankPosition,
    Verdict,
    count,
    load_if_sound,
)
from shimkit._loaders.position import KEY, Entry, Position, positions_in
from shimkit.patches.transformers._adapter import (
    LAYOUT,
    RESUME_FILES,
    STATE_FILE,
    decode,
    entry_in,
    order_file,
)

_ARGUMENTS, _RANDOM = "training_args.bin", "rng_state*.pth"
_WEIGHTS = ("*.safetensors", "*model*.bin", "global_step*", "pytorch_model_fsdp*", "*/adapter_*")
_SEEK = "transformers-seek"
FILES = (STATE_FILE, _ARGUMENTS, "shimkit_*", "config.json", *RESUME_FILES)


def read(folder: Path) -> Checkpoint | None:
    """An output folder may have a `trainer_state.json` too, beside its checkpoints."""
    has_state = (folder / STATE_FILE).exists() and not any(folder.glob("checkpoint-*"))
    if not (has_state or any(folder.glob(_RANDOM))):
        return None
    return _read(folder)


def read_unfinished(folder: Path) -> Checkpoint | None:
    """By now, only the name can tell that a save had begun."""
    return _read(folder) if re.fullmatch(r"checkpoint-\d+", folder.name) else None


def _read(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder, "Trainer")
    _check_files(checkpoint)
    if not (state := checkpoint.load(folder / STATE_FILE)):
        return checkpoint
    checkpoint.step = state["global_step"]
    if entry := entry_in(state):
        loaders.open_entry(checkpoint, entry)
        _judge_entry(checkpoint, entry)
    else:
        _judge_counters(checkpoint, state)
    if (state["epoch"] or 0) % 1 and load_if_sound(folder / _ARGUMENTS).get("ignore_data_skip"):
        text = "the job had ignore_data_skip=True, so the epoch starts over unless the job skips."
        checkpoint.find("arguments", Verdict.UNPROVEN, text, "If it does not, drop that argument.")
    if not any(folder.glob(_RANDOM)):
        text = "it has no optimizer or random state, as under save_only_model. Those start afresh."
        checkpoint.find("files", Verdict.EXACT, text)
    return checkpoint


def _check_files(checkpoint: Checkpoint) -> None:
    folder = checkpoint.path
    checkpoint.check_files(RESUME_FILES)
    if not any(any(folder.glob(each)) for each in _WEIGHTS):
        checkpoint.fail(folder / "model.safetensors", "is missing, as are all other weights")
    for index in folder.glob("*.index.json"):
        for name in sorted(set(checkpoint.load(index).get("weight_map", {}).values())):
            if not (file := folder / Path(name).name).exists():
                checkpoint.fail(file, "is missing")
    for part in filter(sharded.is_sharded, filter(Path.is_dir, sorted(folder.iterdir()))):
        sharded.index_of(checkpoint, part)


def _rank_files(checkpoint: Checkpoint, pattern: str, main: Entry) -> dict[str, Any]:
    """Return the positions in the ranks' own files of the same save."""
    positions: dict[str, Any] = {}
    for saved in map(load_if_sound, checkpoint.path.glob(pattern)):
        if saved.get("stamp") == main["stamp"]:
            positions |= loaders.open_entry(checkpoint, saved)["positions"]
    return positions


def _judge_entry(checkpoint: Checkpoint, entry: Entry) -> None:
    main, orders = positions_in(entry)[0], _rank_files(checkpoint, order_file("*"), entry)
    bookmarks = _rank_files(checkpoint, "shimkit_position_*.pt", entry)
    can_seek = bookmarks and all(
        isinstance(p["extras"].get(_SEEK), dict) for p in bookmarks.values()
    )

    def way_back(position: Position) -> str:
        usual = loaders.way_back_to(position)
        return "seeks, with exact-resume" if can_seek and usual == "replays" else usual

    whole = entry.copy()
    whole["positions"] = orders or entry["positions"]
    loaders.judge_entry(checkpoint, whole, "", way_back)
    if orders:
        return
    lack = f"it lacks a sound {order_file('*')}"
    if main.extras.get(LAYOUT, {}).get("is_shared_out"):
        text = f"{lack}, which says how its epoch was shared out, so {LAYOUT} refuses it."
        checkpoint.find(
            "order", Verdict.FAILS, text, "Copy those files from the job that saved it."
        )
    elif main.sampling and main.rows and main.epoch:
        _doubt_the_order(checkpoint, lack)


def _judge_counters(checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    arguments = load_if_sound(checkpoint.path / _ARGUMENTS)
    known = {
        "ranks": len(glob.glob(_RANDOM, root_dir=checkpoint.path)) or None,
        "workers": arguments.get("dataloader_num_workers"),
        "batch_size": state.get("train_batch_size"),
        "accumulation": arguments.get("gradient_accumulation_steps"),
    }
    checkpoint.layout = {name: value for name, value in known.items() if isinstance(value, int)}
    if any(checkpoint.path.glob(f"{KEY}_*")) and not any(checkpoint.path.glob(order_file("*"))):
        checkpoint.loader_format = 1
    epoch, step = state["epoch"] or 0, state["global_step"]
    accumulation = checkpoint.layout.get("accumulation")
    is_endless = state.get("num_train_epochs") == sys.maxsize  # A stream without a length.
    batches = step * accumulation if accumulation and epoch < 1 else None
    if is_endless and accumulation:
        place = decode(epoch, state["max_steps"] * accumulation, step >= state["max_steps"])
        epoch, batches = (place[0] + 0.5 * bool(place[1]), place[1]) if place else (epoch, None)
    if not epoch % 1:
        way_back, batches, text = "starts an epoch", 0, "it was saved between two epochs."
    elif is_endless:
        way_back, text = "replays", "Trainer reads the epoch again, up to the saved step."
    else:
        way_back, text = "skips indices", "Trainer skips the batches of the saved steps."
    size = checkpoint.layout.get("batch_size")
    rows = batches * size if batches is not None and size else None
    checkpoint.positions.append(RankPosition("", None, int(epoch), batches, rows, False, way_back))
    checkpoint.find("position", Verdict.EXACT, text)
    if epoch % 1 and epoch > 1 and not is_endless:
        _doubt_the_order(checkpoint, f"it was saved after {count(int(epoch), 'whole epoch')}")


def _doubt_the_order(checkpoint: Checkpoint, reason: str) -> None:
    checkpoint.find(
        "order",
        Verdict.UNPROVEN,
        f"{reason}, and the epoch's order is drawn anew. Rows are repeated and lost if they are "
        "grouped by length, under GRPO, or shuffled on several ranks.",
        f"Prefer a checkpoint from the end of an epoch. {FROM_NOW_ON}",
    )
