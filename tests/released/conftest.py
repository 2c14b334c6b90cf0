"""Earlier releases, taken from git history and run in processes of their own."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASES = [
    "06febca",
]
ROOT = Path(__file__).parents[2]


def run_with(code, script, *arguments):
    """Run a script of this folder with the `nemo_kd` that lies in `code`, and return what it printed."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with that release's package."""
    try:
        archive = subprocess.run(
            ["git", "archive", request.param, "nemo_kd"], cwd=ROOT, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs the git history, with the release {request.param}")
    folder = tmp_path_factory.mktemp("release")
    tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(folder, filter="data")
    return folder
