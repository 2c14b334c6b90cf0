"""Earlier releases, taken from git history and run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = ["06febca", "d5843d1"]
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


def package_of(commit, tmp_path_factory):
    """A folder with that release's package, which is named after the commit."""
    try:
        archive = subprocess.run(["git", "archive", commit, "nemo_kd"], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs the git history, with the release {commit}")
    folder = tmp_path_factory.mktemp("release") / commit
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return package_of(request.param, tmp_path_factory)
