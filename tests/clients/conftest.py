import os
import socket
import subprocess

import pytest

from tests.support.command import ROOT

CLIENTS = ROOT / ".cache" / "clients"


@pytest.fixture
def run_client(tmp_path):
    """Runs a program in an empty project, with a home of its own and none of the user's settings or keys."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these with `make test-clients`"
    (home := tmp_path / "home").mkdir()
    (project := tmp_path / "project").mkdir()
    folders = [CLIENTS / "node_modules" / ".bin", CLIENTS / "venv" / "bin", os.defpath]
    plain = {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders)), "PWD": str(project), "DO_NOT_TRACK": "1"}

    def run(*command, **environment):
        done = subprocess.run(
            command,
            cwd=project,
            env=plain | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.home, run.project = home, project
    return run
