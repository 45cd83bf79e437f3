"""Run the command as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, stdin="", **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=inherited | {"PYTHONUTF8": "1"} | environment,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
    )


def run_command(*arguments, **options):
    return run_python("-m", "strata_triton", *arguments, **options)
