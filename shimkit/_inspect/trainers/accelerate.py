"""A folder that accelerate's `save_state` has written."""

import glob
import itertools
from pathlib import Path

from shimkit._inspect import inert, loaders, sharded
from shimkit._inspect.checkpoint import FROM_NOW_ON, Checkpoint, Verdict, load_if_sound
from shimkit._inspect.trainers import states
from shimkit._loaders import torchdata_state
from shimkit._loaders.formats import UNSTAMPED
from shimkit._loaders.position import KEY, Entry, positions_in
from shimkit._state.random_state import torch_state_checksum
from shimkit.patches.accelerate._adapter import is_same_save, rank_file, ranks_with_files

_RANDOM, _STATES, _OURS = "random_states_*.pkl", "dl_state_dict*.bin", "shimkit_loader_*.bin"
_CUSTOM = "custom_checkpoint_*.pkl"
_NEEDED = (
    *("model*.safetensors", "pytorch_model*.bin", "optimizer*.bin", "scheduler*.bin"),
    *("scaler.pt", _CUSTOM, "pytorch_model*/*_states.pt"),
)
FILES = (_RANDOM, _STATES, _OURS, *_NEEDED)


def read(folder: Path) -> Checkpoint | None:
    if not any(any(folder.glob(each)) for each in (_RANDOM, _STATES, _OURS, "optimizer.bin")):
        return None
    checkpoint = Checkpoint(folder, "accelerate")
    checkpoint.check_files(_NEEDED)
    for part in filter(sharded.is_sharded, filter(Path.is_dir, sorted(folder.iterdir()))):
        sharded.index_of(checkpoint, part)
    if not (ranks := len(glob.glob(_RANDOM, root_dir=folder))):
        checkpoint.fail(folder / _RANDOM, "is missing, so the save did not finish")
    if (folder / "optimizer.bin").exists() and not any(folder.glob("*model*")):
        text = "it has no model file, so a resume fails unless a hook of the job loads the weights."
        checkpoint.find("files", Verdict.UNPROVEN, text)
    for index in itertools.count():
        file = folder / (f"dl_state_dict_{index}.bin" if index else "dl_state_dict.bin")
        if file.exists():
            _read_stateful(checkpoint, file, index, ranks)
        elif not ranks_with_files(folder, index):
            break
        elif entry := _plain_entry(checkpoint, index):
            loaders.judge_entry(checkpoint, entry, f"loader {index}")
            if not index and (main := checkpoint.positions[0]).rows and not main.has_ended:
                text = "The loader is a plain one, so the job has to call skip_first_batches."
                checkpoint.find("position", Verdict.EXACT, text)
    if not (checkpoint.positions or checkpoint.verdict is Verdict.FAILS):
        _read_registered(checkpoint, ranks)
    if ranks:
        checkpoint.layout.setdefault("ranks", ranks)
    return checkpoint


def _read_stateful(checkpoint: Checkpoint, file: Path, index: int, ranks: int) -> None:
    name, state = f"loader {index}", checkpoint.load(file)
    if not torchdata_state.is_loader_state(state):
        return
    if entry := loaders.entry_of(checkpoint, state):
        loaders.judge_entry(checkpoint, _with_all_ranks(checkpoint, entry, index), name)
        return
    loaders.judge_own_states(checkpoint, {0 if ranks == 1 else None: state}, name)
    loaders.judge_order(checkpoint, state)
    # A rank that is sent its batches counts none, and keeps saying that the last pass has ended.
    has_ended = state[torchdata_state.FINISHED] and torchdata_state.batches_in(state) > 0
    if ranks > 1 and not has_ended:
        checkpoint.findings = [each for each in checkpoint.findings if each.check != "position"]
        checkpoint.find(
            "position",
            Verdict.UNPROVEN,
            f"each of {ranks} ranks wrote {file.name}, and all take the last one's position. "
            "accelerate may also have moved it by some batches, so rows may be repeated or lost.",
            FROM_NOW_ON,
        )


def _plain_entry(checkpoint: Checkpoint, index: int) -> Entry | None:
    folder = checkpoint.path
    first = ranks_with_files(folder, index)[0]
    saved = load_if_sound(Path(rank_file(folder, index, first)))
    if "random_state" not in saved:
        return None
    if upstreams := load_if_sound(file := folder / f"random_states_{first}.pkl"):
        random_state = inert.bytes_of(upstreams["torch_manual_seed"], file)
        if torch_state_checksum(memoryview(random_state)) != saved["random_state"]:
            return None  # Another save has been here since.
    return _with_all_ranks(checkpoint, loaders.open_entry(checkpoint, saved[KEY]), index)


def _with_all_ranks(checkpoint: Checkpoint, main: Entry, index: int) -> Entry:
    whole = main.copy()
    for rank in ranks_with_files(checkpoint.path, index):
        saved = load_if_sound(Path(rank_file(checkpoint.path, index, rank)))
        if not (entry := loaders.entry_of(checkpoint, saved)):
            continue
        if is_same_save(entry, main):
            whole["positions"] = entry["positions"] | whole["positions"]
        elif entry["stamp"] == UNSTAMPED and not positions_in(entry)[0].rows:
            # Format 1 does not say that rank 0 read for all, but then the others count no row.
            whole["layout"] = main["layout"] | {"split": "dispatch"}
    return whole


def _read_registered(checkpoint: Checkpoint, ranks: int) -> None:
    """Look among the objects of `register_for_checkpointing`."""
    saved = {file.stem: load_if_sound(file) for file in sorted(checkpoint.path.glob(_CUSTOM))}
    if found := states.states_in(saved):
        states.read(checkpoint, found, ranks)
        return
    checkpoint.find(
        "position",
        Verdict.UNPROVEN,
        "it holds no position in the data, so the epoch starts over unless the job calls "
        "skip_first_batches. If the data is shuffled, that call can repeat and lose rows too.",
        FROM_NOW_ON,
    )
