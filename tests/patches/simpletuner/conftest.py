import contextlib
import importlib

import pytest


@pytest.fixture(scope="session", autouse=True)
def _simpletuner_imported_from_a_scratch_folder(tmp_path_factory):
    """The import truncates ./debug.log, so no test file may do it at collection."""
    with contextlib.chdir(tmp_path_factory.mktemp("import")):
        importlib.import_module("simpletuner.helpers.training.trainer")
