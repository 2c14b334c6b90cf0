"""What the user sees of a model that comes from the Hub."""

import json
import os
import subprocess
import sys

import pytest

from tests.launching.loopback_hub import NAME, TOKEN, LoopbackHub
from tests.tiny import tiny_hf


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
