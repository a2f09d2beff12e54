"""Fresh processes that have inherited none of the test run's shimkit settings."""

import os
import subprocess
import textwrap


def clean_environment(**variables):
    return {k: v for k, v in os.environ.items() if "SHIMKIT_" not in k} | variables


def run(*command, env=None, check=True, timeout=300, **options):
    finished = subprocess.run(
        [textwrap.dedent(str(word)) for word in command],
        env=clean_environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished
