from pathlib import Path
from types import SimpleNamespace

import pytest

from fa_profile.cli import main


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).with_name("fixtures")


@pytest.fixture
def fa_profile(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
