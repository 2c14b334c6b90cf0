"""Which releases of other packages are taken."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import datasets
import pytest

from nemo_kd.data.sources.finding import HubDataset
from nemo_kd.errors import UserError
from nemo_kd.files.hub import hub_id
from nemo_kd.portable.versions import CONTAINER, FOR_DATASETS, FOR_LAUNCHING, SUPPORTED, check_versions

ROOT = Path(__file__).parents[1]
IN_25_11 = dict(re.findall(r"^([\w-]+)==(.*)", (ROOT / ".ci/nemo-25.11.txt").read_text(), re.M))


@pytest.fixture
def install(tmp_path, monkeypatch):
    def add(releases):
        for name, version in releases.items():
            (folder := tmp_path / f"{name.replace('-', '_')}-0.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return add


def test_nvidias_own_builds_pass(install):
    builds = {"torch": "2.9.0a0+50eac811a6.nv25.9", "nemo-toolkit": "2.6.0rc0", "megatron-core": "0.15.0rc8+0d8e071"}
    install(IN_25_11 | builds)
    assert check_versions(SUPPORTED | FOR_LAUNCHING | FOR_DATASETS) is None
    assert f"FROM {CONTAINER}\n" in (ROOT / "Dockerfile").read_text()


def test_the_next_container_is_refused_by_name(install):
    install({"nemo-toolkit": "2.7.0", "megatron-core": "0.16.0rc0", "nvidia-modelopt": "0.41.0"})
    with pytest.raises(UserError, match=r"megatron-core 0\.16.*nvidia-modelopt 0\.41.*nemo:26\.02.*Use .*nemo:25\.11"):
        check_versions()


@pytest.mark.parametrize("name", SUPPORTED)
def test_each_package_is_checked(install, name):
    install({name: "99.0"})
    with pytest.raises(UserError, match=f"Found {name} 99.0, but"):
        check_versions()


@pytest.mark.container
def test_the_second_environment_has_the_containers_releases():
    if Path(sys.prefix).name != ".venv-25.11":
        pytest.skip("runs in .venv-25.11")
    assert {name: metadata.version(name) for name in IN_25_11} == IN_25_11


@pytest.mark.container
def test_other_packages_hydra_plugins_stay_quiet():
    command = [sys.executable, "-m", "nemo_kd.train", "loss=jsd", "--cfg", "job"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.container
def test_a_datasets_script_never_runs(tmp_path, monkeypatch):
    (tmp_path / "owner/set").mkdir(parents=True)
    (tmp_path / "owner/set/set.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_TRUST_REMOTE_CODE", True, raising=False)
    with pytest.raises(UserError, match=r"script|custom code|dataset script|execute"):
        _ = HubDataset("owner/set", hub_id("hf://owner/set")).dataset
    assert not (tmp_path / "ran").exists()
