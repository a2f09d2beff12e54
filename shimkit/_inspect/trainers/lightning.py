"""A checkpoint of Lightning's `Trainer`: one file, or a sharded folder. Fabric's has no loops."""

from pathlib import Path
from typing import Any

from shimkit._inspect import loaders, sharded
from shimkit._inspect.checkpoint import EARLIER, FROM_NOW_ON, Checkpoint, Verdict, count
from shimkit._inspect.trainers import states
from shimkit._loaders import torchdata_state
from shimkit._loaders.position import KEY
from shimkit.patches.lightning._adapter import STOPPED

_VERSION = "pytorch-lightning_version"
_META = "meta.pt"
_DEEPSPEED = "checkpoint/*mp_rank_00_model_states.pt"
FILES = (_META, sharded.METADATA, "*.distcp", "latest")


def is_trainers(content: Any) -> bool:
    return isinstance(content, dict) and _VERSION in content


def read(folder: Path) -> Checkpoint | None:
    checkpoint = Checkpoint(folder, "Fabric")
    if files := sorted(folder.glob(_DEEPSPEED)):
        checkpoint.check_files(["checkpoint/*_states.pt"])
        if not (folder / "latest").is_file():
            checkpoint.fail(folder / "latest", "is missing, and a save writes it last")
        content = checkpoint.load(files[0])
        ranks = content.get("dp_world_size")
    elif (folder / _META).is_file() or (folder.suffix == ".ckpt" and sharded.is_sharded(folder)):
        sharded.index_of(checkpoint, folder)
        content, ranks = checkpoint.load(folder / _META), sharded.writers_of(folder)
    else:
        return None
    if is_trainers(content):
        read_trainers(checkpoint, content, ranks, is_sharded=True)
    elif content:
        states.read(checkpoint, content, ranks)
    return checkpoint


def read_trainers(
    checkpoint: Checkpoint, content: dict[str, Any], ranks: int | None, *, is_sharded: bool = False
) -> None:
    checkpoint.kind, checkpoint.step = "Lightning", content.get("global_step")
    checkpoint.versions["lightning"] = content[_VERSION]
    if "lr_schedulers" not in content or not (is_sharded or "optimizer_states" in content):
        text = "it holds only the weights, so fit(ckpt_path=...) raises KeyError."
        checkpoint.find("files", Verdict.FAILS, text, f"{EARLIER} Save without save_weights_only.")
        return
    loop = content["loops"]["fit_loop"]
    saved, batches = loop["state_dict"], loop["epoch_loop.batch_progress"]
    epochs, trained = loop["epoch_progress"]["total"], batches["current"]["processed"]
    begun = batches["current"]["ready"]
    has_ended = (batches["is_last_batch"] and begun == trained) or epochs["ready"] > epochs[
        "started"
    ]
    for index, plain in saved.get(KEY, {}).items():
        loaders.judge_entry(checkpoint, loaders.open_entry(checkpoint, plain), f"loader {index}")
    for index, state in enumerate(saved.get("combined_loader", [])):
        name = f"stateful loader {index}"
        if not torchdata_state.is_loader_state(state):
            text = "a loader of the job's own has saved a state that shimkit cannot judge."
            checkpoint.find("position", Verdict.UNPROVEN, text)
        elif entry := loaders.entry_of(checkpoint, state):
            loaders.judge_entry(checkpoint, entry, name)
        elif has_ended or (not begun and torchdata_state.batches_in(state) > 1):  # The last pass's.
            loaders.judge_own_states(
                checkpoint, {0: state | {torchdata_state.FINISHED: True}}, name
            )
        else:
            loaders.judge_own_states(checkpoint, {0: state}, name)
            loaders.judge_order(checkpoint, state)
            loaders.judge_one_rank_for_all(checkpoint, state, ranks)
            _judge_fetched_ahead(checkpoint, state, trained)
    checkpoint.positions = [
        each._replace(epoch=content["epoch"]) if each.epoch is None else each
        for each in checkpoint.positions
    ]
    was_cut = trained and not has_ended and epochs["processed"] == epochs["started"]
    if was_cut and STOPPED not in saved:
        text = (
            f"its epoch counts as done after {count(trained, 'batch')}. If the job was stopped "
            "there, a resume skips the rest of that epoch unless it sets max_steps."
        )
        checkpoint.find("epoch", Verdict.UNPROVEN, text)
    if any(each.check == "position" for each in checkpoint.findings):
        return
    if has_ended:
        text = (
            "it was saved at the end of an epoch, and holds no position in the data. No row is "
            "lost, but under max_steps Lightning may add one more batch to that epoch."
        )
        checkpoint.find("position", Verdict.UNPROVEN, text, FROM_NOW_ON)
    elif not trained:
        checkpoint.find("position", Verdict.EXACT, "it was saved between two epochs.")
    elif elsewhere := states.states_in({k: v for k, v in content.items() if k != "loops"}):
        states.read(checkpoint, elsewhere, ranks)
        checkpoint.step = content.get("global_step")
        text = (
            "the job's own hooks saved the position, perhaps a batch after Lightning fetched one."
        )
        checkpoint.find("position", Verdict.UNPROVEN, text)
    else:
        checkpoint.find(
            "position",
            Verdict.STARTS_OVER,
            f"it was saved {count(trained, 'batch')} into epoch {content['epoch']}, and holds no "
            "position in the data. Unless the job skips them itself, the loader starts a new pass.",
            f"Prefer a checkpoint from the end of an epoch. {FROM_NOW_ON}",
        )


def _judge_fetched_ahead(checkpoint: Checkpoint, state: dict[str, Any], trained: int) -> None:
    fetched = torchdata_state.batches_in(state)
    if fetched > trained:
        rows, ahead = loaders.rows_in(state), fetched - trained
        in_rows = f" ({count(rows * ahead // fetched, 'row')})" if rows else ""
        checkpoint.findings = [each for each in checkpoint.findings if each.check != "position"]
        checkpoint.find(
            "position",
            Verdict.LOSES_ROWS,
            f"each rank skips {count(ahead, 'batch')}{in_rows} that Lightning had fetched ahead, "
            "and not trained on.",
            FROM_NOW_ON,
        )
