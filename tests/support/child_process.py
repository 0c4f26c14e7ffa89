"""Runs a function from `support` in a new interpreter, with warnings as errors."""

import os
import subprocess
import sys
from pathlib import Path

_TESTS = Path(__file__).parents[1]
# Only so that a deadlock fails instead of hanging.
_PATIENCE_SECONDS = 600


def start(scenario, *arguments, first_on_path=(), cwd=None, **variables):
    """`variables` are added to the environment, or removed from it if None."""
    path = [*first_on_path, _TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | dict(PYTHONPATH=os.pathsep.join(map(str, path))) | variables
    program = f"from {scenario.__module__} import {scenario.__name__} as f; f(*{arguments!r})"
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "error", "-c", program],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the child printed. It must exit with 0 and say nothing on stderr."""
    try:
        stdout, stderr = process.communicate(timeout=_PATIENCE_SECONDS)
    finally:
        process.kill()
    assert (process.returncode, stderr) == (0, ""), stderr
    return stdout.strip()


def run(scenario, *arguments, **options):
    return finish(start(scenario, *arguments, **options))
