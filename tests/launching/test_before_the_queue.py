"""What `launch` checks and writes, with no Slurm at hand."""

import io
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from nemo_kd import launch, train
from nemo_kd.launching import bundle
from tests.training_runs import arguments


@pytest.fixture
def dry(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())  # nemo-run passes it on to its commands

    def run(keys, status=0):
        slurm = {
            "executor": "slurm",
            "executor.job_dir": tmp_path / "jobs",
            "out_dir": tmp_path / "run",
            "dry_run": True,
        }
        assert launch.main(arguments(job, slurm, keys)) == status
        assert not (tmp_path / "run").exists()
        return "".join(capsys.readouterr())

    return run


def test_the_script_follows_the_keys(dry):
    keys = {"trainer.num_nodes": 2, "trainer.devices": 4, "data.global_batch_size": 16, "executor.time": "1-02:00:00"}
    keys |= {"executor.account": "lab", "executor.partition": "big", "executor.sbatch.qos": "high"}
    script = dry(keys)
    for flag in ("nodes=2", "ntasks-per-node=4", "time=1-02:00:00", "account=lab", "partition=big", "qos=high"):
        assert f"#SBATCH --{flag}\n" in script
    assert "gpus" not in script and "--container" not in script
    assert "#SBATCH --gpus-per-node=4\n" in dry(keys | {"trainer.accelerator": "gpu"})


def test_a_container_gets_the_code_the_variables_and_its_own_paths(dry, job, tmp_path, cache_dir):
    data = Path(job["data.path"])
    keys = {
        "executor.container_image": "image.sqsh",
        "executor.env.LD_PRELOAD": "my lib;1",
        "data.path": "/in/rows.jsonl",
    }
    mounts = [str(tmp_path.parent), f"{data.parent}:/in"]
    script = dry(keys | {"executor.mounts": f"[{','.join(mounts)}]", "executor.env.WANDB_API_KEY": "s3cret"})
    assert "--container-env LD_PRELOAD,WANDB_API_KEY" in script and f"{data.parent}:/in" in script
    assert "s3cret" not in script

    (code,) = tmp_path.glob("jobs/experiments/*/*/train_1/code")
    assert (code / "nemo_kd/launching/bundle.py").read_bytes() == Path(bundle.__file__).read_bytes()
    assert yaml.safe_load((code / "config.yaml").read_text())["data"]["path"] == "/in/rows.jsonl"
    (tmp_path / "python").write_text('#!/bin/sh\necho "$LD_PRELOAD|$PYTHONPATH"')
    (tmp_path / "python").chmod(0o755)
    image = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LD_PRELOAD": ""}
    seen = subprocess.run(["bash", code / "train.sh"], env=image, capture_output=True, text=True).stdout
    assert seen == f"my lib;1|{code}\n"

    message = dry(keys | {"executor.mounts": f"[{mounts[1]}]"}, status=2)
    assert f"out_dir={tmp_path}/run is not mounted" in message and "The container sees it as /in/teacher" in message


def test_over_ssh_the_clusters_paths_are_taken_on_trust(dry):
    keys = {"executor.ssh_host": "127.0.0.1", "executor.job_dir": "/cluster/jobs", "data.path": "/cluster/data"}
    assert "out_dir=run must be an absolute path" in dry(keys | {"out_dir": "run"}, status=2)
    assert "HF_TOKEN can't cross SSH" in dry(keys | {"executor.env.HF_TOKEN": "x"}, status=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"executor": "local", "executor.partition": "big"}, "executor.partition has no effect"),
        ({"executor.account": "a; touch b"}, "executor.account"),
        ({"executor.time": "14400"}, "put it in quotes"),
        ({"data.path": "/no/such.txt"}, "/no/such.txt"),
        ({"trainer.devices": 4}, "data.global_batch_size=4"),
    ],
)
def test_mistakes(dry, keys, message):
    assert message in dry(keys, status=2)


def test_a_dry_run_shows_the_data_and_warns_of_memory(job, tmp_path, capsys):
    keys = {"out_dir": tmp_path / "run", "dry_run": True, "parallel.pp": 2}
    for size, warns in ((1e-4, True), (1, False)):
        assert train.main(arguments(job, keys, {"trainer.device_memory_gb": size})) == 0
        printed = capsys.readouterr().out
        assert "40 rows" in printed and "⟦" in printed and "optimizer" in printed
        assert ("won't fit" in printed) == warns
    assert not (tmp_path / "run").exists()
