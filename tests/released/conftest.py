"""What earlier releases wrote. `write_stored.py` had them write it."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.released.releases import RELEASES, STORED

ROOT = Path(__file__).parents[2]


def run_with(code, script, *arguments):
    """Run a script of this folder with the `nemo_kd` that lies in `code`, and return what it printed."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    environment = os.environ | {"PYTHONPATH": str(code)}
    result = subprocess.run(
        command, env=environment, cwd=code, capture_output=True, text=True
    )  # ranks look there first
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def interface_of(code):
    described = json.loads(run_with(code, "print_interface.py").splitlines()[-1])
    assert described["package"] == str(code)
    return set(described["interface"])


def unpacked(commit, tmp_path_factory):
    """A folder with all that this release wrote, which is named after the commit."""
    parent = tmp_path_factory.mktemp("released")
    with tarfile.open(STORED / f"{commit}.tar.xz") as archive:
        archive.extractall(parent, filter="tar")
    return parent / commit


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """Tests copy what they change."""
    return unpacked(request.param, tmp_path_factory)
