"""A program written against a release keeps working."""

import json

import pytest

from tests.released.conftest import ROOT, interface_of

pytestmark = pytest.mark.stack
IN_THE_CHANGELOG = {"data.seq_length=2048", "trainer.val_check_interval=250", "nemo_kd.DistillationGPTModel.ledger"}


@pytest.fixture(scope="session")
def today():
    return interface_of(ROOT)


def test_commands_flags_keys_and_signatures_stay(release, today):
    released = set(json.loads((release / "interface.json").read_text()))
    samples = ["convert --to hf", "train optim.lr=0.0001", "launch executor=slurm", "nemo_kd.distill(trainer at 3)"]
    assert set(samples) <= released
    assert {line.rpartition(" ")[2] for line in released - today if " requires " not in line} <= IN_THE_CHANGELOG
    assert sorted(line for line in today - released if " requires " in line and line.split()[0] in released) == []
