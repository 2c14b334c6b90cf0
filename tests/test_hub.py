"""What the user sees of a model that comes from the Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launching.loopback_hub import NAME, TOKEN, LoopbackHub
from tests.tiny import tiny_hf
from tests.training_runs import succeed


@pytest.mark.stack
def test_a_message_names_the_model_as_typed_and_shows_no_bar(tmp_path):
    config = tiny_hf(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "no_such"}))
    with LoopbackHub() as hub:
        hub.push(config.parent)
        environment = os.environ | hub.variables | {"HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-m", "nemo_kd.convert", f"{NAME}@main", tmp_path / "out", "--to", "nemo"]
        _, cached = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2))
    assert cached.stderr.startswith(f"error: {NAME}@main/config.json") and "snapshots" not in cached.stderr


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub() as hub:
        hub.push(tiny_hf(tmp_path / "model"))
        yield hub


@pytest.fixture
def download(hub, tmp_path):
    """In a process of its own, as the library reads the Hub's address only once. Gives the folder, or the error."""
    script = "import sys, time; from nemo_kd.files import hub; time.sleep = lambda _: None\n"
    script += "try: print(hub.download(sys.argv[1], ['*'], 'model'))\nexcept hub.UserError as error: print(error)"
    environment = os.environ | hub.variables | {"HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(tmp_path / "hub")}
    return lambda name: succeed([sys.executable, "-c", script, name], env=environment).strip()


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_a_download_goes_on_when_the_hub_is_busy_midway(hub, download):
    hub.busy["tokenizer.json"] = 2
    assert contents(download(NAME)) == hub.commits[hub.main] and not hub.busy.total()


def test_an_incomplete_download_never_passes_for_whole(hub, download):
    hub.busy["generation_config.json"] = 1000
    for name in (NAME, NAME, f"{NAME}@{hub.main}"):
        assert download(name).endswith("Run the command again later.")
    hub.busy.clear()
    assert contents(download(NAME)) == hub.commits[hub.main]


@pytest.mark.container
def test_with_the_hub_away_the_cache_serves_and_the_rest_is_refused(hub, download):
    folder = download(NAME)
    hub.shutdown()
    hub.server_close()
    assert download(NAME) == folder
    assert download("lab/other").startswith("The model lab/other doesn't exist here, and Hugging Face didn't give it")


def test_a_cached_model_with_its_commit_needs_no_network(hub, download):
    folder, hub.requests = download(NAME), 0
    assert download(f"{NAME}@{hub.main}") == folder and hub.requests == 0
