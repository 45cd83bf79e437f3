import logging
import sys

import pytest

from strata_triton import cli


@pytest.fixture
def call(monkeypatch, capsys):
    """The command in this process: its exit code, stdout and stderr."""
    log = logging.getLogger("strata_triton")
    monkeypatch.setattr(log, "handlers", [])

    def run(*arguments):
        capsys.readouterr()  # what other fixtures printed
        monkeypatch.setattr(sys, "argv", ["strata-triton", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    yield run
    log.setLevel(logging.NOTSET)
