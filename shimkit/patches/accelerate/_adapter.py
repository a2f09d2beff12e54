"""Where accelerate's `save_state` keeps a loader's position, and where `load_state` finds it.

Each rank writes a file of its own. `save_state` has no barrier, so a kill can leave a folder with
files from two saves: one counts only if it is from the same save as the first rank's.
"""

import collections
import glob
import os
import zlib
from typing import Any

from shimkit._loaders.exchange import attempt
from shimkit._loaders.formats import read_entry
from shimkit._loaders.messages import log
from shimkit._loaders.position import (
    KEY,
    Entry,
    Layout,
    Position,
    Stamp,
    layout_in,
    new_entry,
    positions_in,
)
from shimkit._loaders.prepared import base_of, place_of
from shimkit._loaders.resharing import needs_resharing
from shimkit._streams.side_table import SideTable
from shimkit.patching import is_applied

CHECKPOINTING = "accelerate.checkpointing"
LAYOUT = "accelerate-resume-layout"
WAY_ROUND = "set SHIMKIT_DISABLE='accelerate-resume-*' to resume as accelerate would"

_saves: collections.Counter[tuple[str, int]] = collections.Counter()  # By the folder and loader.
loaded_layouts: SideTable[list[Layout]] = SideTable(list)  # By the loader.


def has_state(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def entry_for(loader: Any, position: Position, folder: Any, index: int) -> Entry:
    """Ranks that all save to a folder have done so equally often, with no need to agree on it."""
    _saves[str(folder), index] += 1
    save = zlib.crc32(os.fsencode(folder), _saves[str(folder), index])
    stamp = Stamp(attempt=attempt(), save=save)
    return new_entry(stamp, place_of(loader, loader.gradient_state.num_steps).layout, [position])


def rank_file(folder: Any, index: int, process: int | str) -> str:
    return os.path.join(folder, f"shimkit_loader_{index}_rank_{process}.bin")


def ranks_with_files(folder: Any, index: int) -> list[int]:
    names = glob.glob(rank_file("", index, "*"), root_dir=folder)
    numbers = (name.removesuffix(".bin").rpartition("_")[2] for name in names)
    return sorted(map(int, filter(str.isdecimal, numbers)))


class RankFiles:
    """Our files for one loader. `args` and `kwargs` are the rest of `load_accelerator_state`'s."""

    def __init__(
        self, folder: Any, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], patch_id: str
    ) -> None:
        self.folder, self.index, self._patch_id = folder, index, patch_id
        self.ranks = ranks_with_files(folder, index)
        # After `process_index`, `scaler` and `map_location`, newer releases take torch.load's.
        self._options = kwargs.get("load_kwargs") or (args[3] if args[3:] else None) or {}

    def of(self, process: int) -> Any:
        return self.read(rank_file(self.folder, self.index, process))

    def read(self, path: str) -> Any:
        """Use the function and the options that upstream uses for its own files."""
        import torch
        from accelerate import checkpointing

        try:
            return getattr(checkpointing, "load", torch.load)(path, **self._options)
        except FileNotFoundError:
            return None
        except Exception as error:  # noqa: BLE001 - as good as absent
            log(self._patch_id, f"{path} is damaged ({type(error).__name__}), and is passed over.")
            return None


def with_own_files(main: Entry, loader: Any, files: RankFiles) -> Entry:
    """Add this process's position, and that of the peer with which it shares a reader.

    On another layout, it may need that of any rank.
    """
    from accelerate import PartialState

    place, first = place_of(loader), positions_in(main)[0]
    peers = PartialState().num_processes // place.layout.ranks
    loaded_layouts[loader][:] = [layout_in(main)]
    processes = {place.process, place.rank * peers}
    if is_for_another_layout(loader, main):
        processes = set(files.ranks)
    for process in processes - {first.process}:
        if saved := files.of(process):
            entry = read_entry(saved.get(KEY), WAY_ROUND)
            if is_same_save(entry, main):
                main = main | {"positions": main["positions"] | entry["positions"]}
    return main


def is_same_save(entry: Entry, main: Entry) -> bool:
    own, first, stamp = positions_in(entry)[0], positions_in(main)[0], entry["stamp"]
    if stamp["attempt"] and stamp == main["stamp"]:
        return True
    # A save by the first rank alone puts the counts out of step.
    is_same_step = (own.epoch, own.rows) == (first.epoch, first.rows)
    return stamp["attempt"] == main["stamp"]["attempt"] and is_same_step


def is_for_another_layout(loader: Any, entry: Entry | None) -> bool:
    return is_applied(LAYOUT) and needs_resharing(base_of(loader), place_of(loader), entry)
