"""The state of the global random generators, as plain data."""

import random
import sys
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

State = dict[str, Any]


class Variable(NamedTuple):
    """Something that a random order depends on."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def variable_of(generator: Any) -> Variable | None:
    """Adapt a generator of Python's, NumPy's or torch's, or the module with the global one."""
    if generator is random or type(generator) is random.Random:
        return Variable(generator.getstate, lambda s: generator.setstate((s[0], tuple(s[1]), s[2])))
    module = str(type(generator).__module__)  # A compiled function's type has a descriptor there.
    name = f"{module.partition('.')[0]}.{type(generator).__name__}"
    if name == "torch.Generator":
        return Variable(generator.get_state, lambda state: generator.set_state(state.cpu()))
    if name == "numpy.RandomState" or generator is sys.modules.get("numpy.random", ...):
        return Variable(lambda: _plain(generator.get_state()), generator.set_state)
    if name == "numpy.Generator":
        bits = generator.bit_generator
        return Variable(lambda: _plain(bits.state), lambda state: setattr(bits, "state", state))
    return None


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return tuple(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state


def global_generators(device: Any = None) -> dict[str, Variable]:
    """Return them by name. That of `device` goes by its type, such as `cuda` or `xpu`."""
    import torch

    modules = {"python": random, "numpy": sys.modules.get("numpy.random")}
    found = {n: variable_of(g) for n, g in (modules | {"torch": torch.default_generator}).items()}
    module: Any = getattr(torch, device.type, None) if device else None
    if hasattr(module, "get_rng_state"):
        found[device.type] = Variable(
            lambda: module.get_rng_state(device), lambda s: module.set_rng_state(s.cpu(), device)
        )
    return {name: variable for name, variable in found.items() if variable}


def capture_random_state(device: Any) -> State:
    return {name: each.get() for name, each in global_generators(device).items()}


def restore_random_state(state: State, device: Any) -> None:
    for name, generator in global_generators(device).items():
        if name in state:
            generator.set(state[name])


def torch_state_checksum(state: Any) -> int:
    """`state` is the generator's tensor, or a `memoryview` of its bytes."""
    return zlib.crc32(bytes(state.tolist()))


def keeping_torch_generator() -> AbstractContextManager[None]:
    """Undo a block's draws from torch's CPU generator, such as a new iterator's seed."""
    import torch

    return torch.random.fork_rng(devices=[])  # type: ignore[no-any-return]
