"""`shimkit verify`: finds the user's function, and keeps their errors apart from ours."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import shimkit
from shimkit._verify.errors import CannotVerifyError, without_our_frames
from shimkit.cli._text import UsageError


def main(target: str, options: dict[str, int], *, as_json: bool) -> int:
    try:
        with _output_to_stderr():
            report = shimkit.verify(_find_function(target), **options)
    except CannotVerifyError as error:
        raise UsageError(error) from None
    except UsageError:
        raise
    except SystemExit as stop:
        raise UsageError(
            f"{target} called exit({stop.code!r}). Put what starts the job under "
            '`if __name__ == "__main__":`'
        ) from None
    except Exception as error:  # noqa: BLE001 - it is the user's, and theirs to read
        traceback.print_exception(error.with_traceback(without_our_frames(error.__traceback__)))
        raise UsageError(f"{target} raised the error above, so nothing was verified") from None
    print(json.dumps(list(map(asdict, report.checks)), indent=2) if as_json else report)
    return int(report.ok is False)


def _find_function(target: str) -> Callable[..., Any]:
    where, _, name = target.rpartition(":")
    if not (where and all(part.isidentifier() for part in name.split("."))):
        raise UsageError(f"expected FILE.py:FUNCTION, such as train.py:make_stream, not {target!r}")
    sys.argv = [where]  # A script that parses its arguments as it is imported must not see ours.
    is_file = where.endswith(".py") or "/" in where or os.sep in where
    module = _import_file(Path(where).expanduser()) if is_file else _import_module(where)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [
                each
                for each, value in vars(module).items()
                if inspect.isfunction(value) and value.__module__ == module.__name__
            ]
            raise UsageError(f"{where} has no {name}; it defines {', '.join(own) or 'no function'}")
        found = getattr(found, part)
    return found  # type: ignore[no-any-return]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    # Under its own name where that is free, so that its neighbours and its pickles find it.
    name = path.stem if path.stem not in sys.modules else f"_verified_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    sys.path[:0] = [str(path.resolve().parent), os.getcwd()]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a .py file nor the name of a module")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name}, here or on the path") from None
        raise


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep what the user's code and its workers print out of the report, which may be JSON."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)
