"""The state of the global random generators, as plain data."""

import random
import sys
from contextlib import AbstractContextManager

from shimkit._streams.pipeline import State


def capture_random_state() -> State:
    import torch

    state: State = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_random_state(state: State) -> None:
    import torch

    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    torch.set_rng_state(state["torch"].cpu())
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())


def keeping_torch_generator() -> AbstractContextManager[None]:
    """Undo a block's draws from torch's CPU generator, such as a new iterator's seed."""
    import torch

    return torch.random.fork_rng(devices=[])  # type: ignore[no-any-return]
