"""The scripts of `recipes/`, copied and edited as a user would, and run on tiny models."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from nemo_kd.checkpoints import open_model
from tests.ranks import run_ranks
from tests.training_runs import arguments, assert_same_run, succeed, wait_for

RECIPES = Path(__file__).parents[2] / "recipes"
pytestmark = pytest.mark.stack


def run_a_copy(name, folder, environment, **constants):
    """`constants` are Python expressions for those at the top of the script."""
    text = (RECIPES / name).read_text()
    for constant, value in constants.items():
        text = text.replace(re.search(rf"^{constant} = .*", text, re.M)[0], f"{constant} = {value}")
    (folder / name).write_text(text)
    activated = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"}
    own = {"NEMORUN_HOME": str(folder / "nemo_run"), "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return succeed([sys.executable, name], cwd=folder, env=environment | activated | own)


@pytest.mark.slurm
def test_a_preset_on_slurm_equals_the_local_run(job, finished, slurm, tmp_path):
    keys = arguments(job, {"student.prune.num_layers": "null"})
    site = {"FOLDER": repr(str(tmp_path)), "PARTITION": repr("cpu"), "GPUS_PER_NODE": None}
    run_a_copy("preset_on_slurm.py", tmp_path, slurm, PRESET="recipes.demo", KEYS=keys, **site)
    wait_for(lambda: not succeed(["squeue", "--noheader"], env=slurm), seconds=360)
    logs = "".join(file.read_text() for file in tmp_path.glob("jobs/**/*.out"))
    assert (tmp_path / "runs/student/hf/config.json").exists(), logs
    assert_same_run(tmp_path / "runs/student", finished)


def _write_corpus(store, prefix):
    from nemo_kd import portable

    portable.install()
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir()
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for document in torch.randint(50, (400, 40), generator=torch.Generator().manual_seed(0)):
        builder.add_document(document, [40])
    builder.finalize(f"{prefix}.idx")


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_nemos_recipe_trains_with_the_scripts_trainer(job, tmp_path, devices):
    run_ranks(_write_corpus, 1, tmp_path / "data/corpus_text_document", join=False)
    models = {role.upper(): repr(str(job[f"{role}.path"])) for role in ("student", "teacher")}
    sizes = {"SEQ_LENGTH": 16, "GLOBAL_BATCH_SIZE": 2, "STEPS": 2, "DEVICES": devices}
    printed = run_a_copy("nemo_recipe.py", tmp_path, dict(os.environ), **models, **sizes)
    assert "FAILED" not in printed, printed  # nemo-run's word for a task's failure, which it doesn't raise
    (last,) = tmp_path.glob("runs/distil/**/checkpoints/*step=1-*-last")
    before, after = open_model(job["student.path"]), open_model(last)
    assert after.architecture == before.architecture
    assert not all(
        torch.equal(after.tensors[name].float(), each.bfloat16().float()) for name, each in before.tensors.items()
    )
