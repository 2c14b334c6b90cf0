"""The package as users install it: outside the checkout, and with whichever releases its own bounds allow.

`NEMO_KD_PYTHONS` names the interpreters to try, separated as in `PATH`.
"""

import json
import os
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.docs import tiny_world
from tests.training_runs import arguments, succeed

ROOT = Path(__file__).parents[1]
PRESETS = sorted(file.stem for file in ROOT.glob("conf/recipe/*.yaml"))
pytestmark = pytest.mark.stack


def pip_arguments(source, folder):
    if source == "wheel":  # `build` makes it from the sdist, which is thereby tested too
        succeed([sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT])
        return list(folder.glob("dist/*.whl"))
    return {"git": [f"git+{ROOT.as_uri()}"], "editable": ["--editable", ROOT]}[source]


def caller(folder):
    """Runs a program of the environment in the folder, which holds a tiny stand-in for the demo's model."""
    tiny_world.write_model(
        folder / tiny_world.SMOL, tiny_world.byte_level(512), max_position_embeddings=128, **tiny_world.DEEP
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return lambda program, *more: succeed([folder / "venv/bin" / program, *more], cwd=folder, env=environment)


def check_the_demo(call, folder, name):
    package = Path(call("python", "-c", "import nemo_kd; print(nemo_kd.__file__)").strip()).parent
    assert package.is_relative_to(ROOT if name == "editable" else folder)
    assert f"  recipe={'|'.join(PRESETS)}\n" in call("nemo-kd", "train", "--help")
    assert "student after" in call("nemo-kd", "train", f"out_dir=demo_{name}")
    assert json.loads((folder / f"demo_{name}/hf/config.json").read_text())["num_hidden_layers"] == 15


@pytest.mark.parametrize(
    "source", ["wheel", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("git", "editable"))]
)
def test_the_demo_runs_beside_our_own_dependencies(tmp_path, source):
    venv.create(tmp_path / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"]
    succeed([*pip, "install", "--no-deps", "--ignore-installed", *pip_arguments(source, tmp_path)])
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])  # as a plain path, without our checkout
    check_the_demo(caller(tmp_path), tmp_path, source)


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("python", os.environ.get("NEMO_KD_PYTHONS", sys.executable).split(os.pathsep))
def test_from_a_wheel_and_from_git(job, tmp_path, python):
    succeed([python, "-m", "venv", tmp_path / "venv"])
    call = caller(tmp_path)
    for name in ("wheel", "git"):
        call("pip", "install", "--quiet", *pip_arguments(name, tmp_path))
        check_the_demo(call, tmp_path, name)
        keys = {"student.path": None, "student.prune.num_layers": 2, "pairs": "final", "out_dir": name}
        assert "student after" in call("nemo-kd", "train", *arguments(job, keys))
        assert json.loads((tmp_path / name / "hf/config.json").read_text())["num_hidden_layers"] == 2
        call("nemo-kd", "generate", f"{name}/hf", "--data", job["data.path"], "--out", f"{name}.jsonl")
        assert len((tmp_path / f"{name}.jsonl").read_text().splitlines()) == 40
        assert "val_kl" in call("nemo-kd", "compare", name)
        call("pip", "uninstall", "--yes", "nemo-kd")
