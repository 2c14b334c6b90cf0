"""The package as users install it: outside the checkout, and with whichever releases its own bounds allow.

`NEMO_KD_PYTHONS` names the interpreters to try, separated as in `PATH`.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.training_runs import arguments, succeed

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.stack, pytest.mark.exhaustive, pytest.mark.timeout(3600)]


@pytest.mark.parametrize("python", os.environ.get("NEMO_KD_PYTHONS", sys.executable).split(os.pathsep))
def test_from_a_wheel_and_from_git(job, tmp_path, python):
    succeed([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", ROOT])
    succeed([python, "-m", "venv", tmp_path / "venv"])
    programs = tmp_path / "venv/bin"

    def call(program, *more):
        return succeed([programs / program, *more], cwd=tmp_path)

    for name, source in {"wheel": next(tmp_path.glob("dist/*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        call("pip", "install", "--quiet", source)
        assert call("python", "-c", "import nemo_kd; print(nemo_kd.__file__)").startswith(str(tmp_path))
        keys = {"student.path": None, "student.prune.num_layers": 2, "pairs": "final", "out_dir": name}
        assert "student after" in call("nemo-kd", "train", *arguments(job, keys))
        assert json.loads((tmp_path / name / "hf/config.json").read_text())["num_hidden_layers"] == 2
        call("nemo-kd", "generate", f"{name}/hf", "--data", job["data.path"], "--out", f"{name}.jsonl")
        assert len((tmp_path / f"{name}.jsonl").read_text().splitlines()) == 40
        assert "val_kl" in call("nemo-kd", "compare", name)
        call("pip", "uninstall", "--yes", "nemo-kd")
