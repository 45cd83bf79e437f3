"""Start the programs that `setup.sh` unpacked. They need their own C library, and so their own loader."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix).parent / "igc"
LIBRARIES = FOLDER / "usr/lib/x86_64-linux-gnu"


def run(program, *arguments, given=b"", environment=None):
    command = [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", LIBRARIES, program, *arguments]
    done = subprocess.run(command, input=given, capture_output=True, env=environment)
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise RuntimeError(f"{Path(program).name} ended with {done.returncode}: {output[-400:]}")
    return done.stdout.decode()


def find(tool):
    (program,) = FOLDER.glob(f"usr/bin/{tool}*")  # ocloc's name has its version
    return program


def versions():
    return ", ".join((FOLDER / "versions").read_text().replace("\t", " ").splitlines())
