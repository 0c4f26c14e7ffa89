"""Remakes docs/verify.svg from a real run of `numbarope verify`."""

import os
import subprocess
import sys
from pathlib import Path

from rich.text import Text

from numbarope_cli.picture import COLUMNS, save_picture


def main() -> None:
    terminal = {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": str(COLUMNS)}
    run = subprocess.run(
        [sys.executable, "-m", "numbarope", "verify"],
        env=os.environ | terminal | {"PYTHONIOENCODING": "utf-8"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )
    if run.returncode:
        sys.exit(run.stdout)
    path = Path(__file__).parents[1] / "docs" / "verify.svg"
    save_picture(path, "numbarope verify", [Text.from_ansi(run.stdout.rstrip())])


if __name__ == "__main__":
    main()
