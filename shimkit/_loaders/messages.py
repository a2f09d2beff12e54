"""What a resume says. Each message names the patch that it comes from."""

import logging
import sys
from typing import cast

from shimkit._core.settings import is_strict, warn_once
from shimkit._loaders.position import Layout, Position, TableOrigin
from shimkit._loaders.protocols import Loader, batch_size_of

NO_POSITION = "from a checkpoint that holds no position in the data"


def is_first_process() -> bool:
    dist = sys.modules.get("torch.distributed")
    return not (dist and dist.is_available() and dist.is_initialized() and dist.get_rank())


def warn_of_rows(patch_id: str, message: str, *, on_all_ranks: bool = True) -> None:
    """Say that rows may be lost or repeated. In strict mode, that stops every rank that knows."""
    if is_first_process() or is_strict() or not on_all_ranks:
        warn_once(f"{message} ({patch_id})")


def log(patch_id: str, message: str) -> None:
    """Say something that costs no row. It shows without any set-up of logging."""
    logging.getLogger("shimkit").warning("shimkit: %s (%s)", message, patch_id)


class Report:
    """The one line that rank 0 writes about a resume, as soon as the way back is known."""

    has_any_begun = False  # In this process.

    def __init__(self, progress: str = "", *, is_same_layout: bool = False) -> None:
        Report.has_any_begun |= bool(progress)
        self.is_due = bool(progress) and is_first_process()
        self.is_same_layout, self.advice, self._progress = is_same_layout, "", progress

    def say(self, patch_id: str, how: str, *checked: str) -> None:
        if not self.is_due:
            return
        self.is_due = False
        what = " and ".join(["the layout"] * self.is_same_layout + [*checked]) or "nothing"
        line = f"resuming {self._progress}, {how}. Checked: {what}.{self.advice}"
        logging.getLogger("shimkit.resume").warning("shimkit: %s (%s)", line, patch_id)

    def say_nothing_is_left(self, patch_id: str) -> None:
        self.say(patch_id, "with no row to skip")

    def say_data_differs(self, patch_id: str) -> None:
        self.say(
            patch_id,
            "but the data does not begin as it did then, so no row is skipped. That is right if "
            "the job resumes its data itself, or draws new data",
        )


def describe_progress(loader: Loader, position: Position, layout: Layout) -> str:
    """Say how far all ranks had come together, on the saved `layout`."""
    epoch = "a pass" if position.epoch is None else f"epoch {position.epoch}"
    if position.has_ended:
        return f"after the end of {epoch}"
    if not (rows := rows_trained(position, layout)):
        return f"at the start of {epoch}"
    unit = "rows" if batch_size_of(loader, unknown=0) else "batches"
    return f"in {epoch}, after {rows:,} of its {unit}"


def rows_trained(position: Position, layout: Layout) -> int:
    """Return the rows of the pass that all ranks had consumed. A short batch counts as whole."""
    ranks = 1 if layout.split == "dispatch" else layout.ranks
    if not (origin := position.origin):
        return position.rows * ranks
    if "done" in origin:
        return cast(TableOrigin, origin)["done"]
    return origin["slots"] * ranks + sum(
        each["slots"] * (each["ranks"] - len(each["further"])) + sum(each["further"].values())
        for each in origin["history"]
    )
