"""The two releases of `transformers`: 5 in `.venv`, and 4.57 in the environment of NVIDIA's container."""

import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENTS = {4: ROOT / ".venv-25.11", 5: ROOT / ".venv"}
RELEASE = int(version("transformers").split(".")[0])
only_in_4 = pytest.mark.skipif(RELEASE != 4, reason="runs in .venv-25.11")
needs_both = pytest.mark.skipif(not ENVIRONMENTS[4].exists(), reason="needs `make .venv-25.11/installed`")


def run_in(release, module, *arguments):
    """Run a module with that release, and return what it printed."""
    command = [ENVIRONMENTS[release] / "bin/python", "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
