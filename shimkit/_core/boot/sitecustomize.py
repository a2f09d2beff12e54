"""The start-up hook for installs where `shimkit.pth` cannot run.

`shimkit run` puts this folder on `PYTHONPATH`. Any Python below it loads this file, so it must
never fail, and it hands over to the `sitecustomize` that it hides.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


def _arm() -> None:
    active = os.environ.get("SHIMKIT_ACTIVE", "").lower().strip(" \t\r\n,;'\"")
    if active in ("1", "true", "yes", "on"):
        if find_spec("shimkit") is None:
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_HERE))))
        __import__("shimkit")


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


try:  # noqa: SIM105 - importing contextlib would slow every start
    _arm()
except Exception:  # noqa: BLE001 - a broken install must not disturb an unrelated Python
    pass
_run_hidden_sitecustomize()
