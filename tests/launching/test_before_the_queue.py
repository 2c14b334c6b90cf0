"""What `launch` checks and writes, with no Slurm at hand."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nemo_kd import launch, prepare, train
from nemo_kd.files.hub import hub_id
from nemo_kd.launching import bundle
from nemo_kd.processes.placement import END_CHAIN
from tests.launching.loopback_hub import NAME, TOKEN
from tests.training_runs import arguments, succeed


def _without_slurm(folder):
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("sinfo", "sbatch"):
            (folder / program.name).symlink_to(program)
    return folder


@pytest.fixture
def dry(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())  # nemo-run passes it on to its commands
    monkeypatch.setenv("PATH", str(_without_slurm(tmp_path / "bin")))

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
    assert "num_layers: 15" in succeed([sys.executable, "-m", "nemo_kd.train", "--cfg", "job"], cwd=code)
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


def test_a_dry_run_shows_every_job_of_the_chain(dry, tmp_path):
    scripts = dry({"executor.jobs": 2}).split("# The job ")[1:]
    for script, name, after in zip(
        scripts, ("prepare", "train_1", "train_2"), (None, "prepare", "train_1"), strict=True
    ):
        assert f"#SBATCH --job-name=run.{name}\n" in script and f"{tmp_path}/run/logs/{name}_" in script
        assert re.findall(r"--dependency=afterany:ID_OF_(\w+)", script) == [after] * bool(after)


def test_an_image_and_its_mounts_stay_text(dry, tmp_path):
    image, mount = "/img/a b$(touch hacked).sqsh", "/it's `touch hacked`;"
    dry({"executor.container_image": image, "executor.mounts": f'[{tmp_path.parent},"{mount}"]'})
    for program, body in {"srun": f'printf "%s\\n" "$@" > {tmp_path}/seen', "scontrol": ""}.items():
        (tmp_path / "bin" / program).unlink(missing_ok=True)
        (tmp_path / "bin" / program).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / "bin" / program).chmod(0o755)
    for script in tmp_path.glob("jobs/experiments/*/*/*_sbatch.sh"):
        succeed(["bash", script], cwd=tmp_path)
        seen = (tmp_path / "seen").read_text().splitlines()
        assert seen[seen.index("--container-image") + 1] == image
        assert f"{mount}:{mount}" in seen[seen.index("--container-mounts") + 1].split(",")
    assert not list(tmp_path.rglob("hacked"))


def test_a_container_keeps_its_downloads_under_a_mount_and_gets_the_token(dry, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    monkeypatch.setenv("HF_HOME", "/not/mounted")
    keys = {"executor.container_image": "image.sqsh", "executor.mounts": f"[{tmp_path.parent}]"}
    script = dry(keys)
    assert f"export HF_HOME={cache_dir}/huggingface\n" in script
    assert "--container-env HF_TOKEN" in script and "hf_s3cret" not in script
    script = dry(keys | {"executor.mounts": f"[{tmp_path.parent},/not:/inside]"})
    assert "export HF_HUB_CACHE=/inside/mounted/hub\n" in script


def test_a_large_preset_asks_for_gpus_though_its_models_cannot_be_reached(tmp_path):
    (tmp_path / "corpus.txt").write_text("Some text.")
    keys = [
        "recipe=llama31_70b_to_8b",
        "data.path=corpus.txt",
        "executor=slurm",
        "executor.job_dir=jobs",
        "dry_run=true",
    ]
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "PATH": str(_without_slurm(tmp_path / "bin")),
    }
    printed = succeed([sys.executable, "-m", "nemo_kd.launch", *keys], env=offline, cwd=tmp_path)
    for flag in ("gpus-per-node=8", "nodes=4", "cpus-per-task=8", "mem=524288M"):
        assert f"#SBATCH --{flag}\n" in printed


@pytest.mark.parametrize(("accelerator", "pruned"), [("cpu", True), ("gpu", False)])
def test_the_preparing_job_leaves_pruning_to_a_gpu(job, tmp_path, monkeypatch, accelerator, pruned):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv(END_CHAIN, str(tmp_path / "end"))
    keys = {"student.prune.num_layers": 1, "student.prune.depth_tokens": 256, "trainer.accelerator": accelerator}
    assert prepare.main(arguments(job, keys, {"cache_dir": tmp_path, "pairs": None})) == 0
    assert (tmp_path / "pruning").exists() == pruned and (tmp_path / "weights").exists()


def test_a_dataset_a_tokenizer_and_a_template_are_pinned_as_models_are(job, hub, tmp_path):
    commit = hub.push(job["student.path"])
    script = """if True:
        import sys
        from nemo_kd.config.schema import RunConfig
        from nemo_kd.launching.checks import with_fixed_revisions
        data = {"path": sys.argv[1] + ":en@train", "tokenizer": sys.argv[1], "chat_template": sys.argv[1] + "@main"}
        data = with_fixed_revisions(RunConfig(data=data)).data
        print(data.path, data.tokenizer, data.chat_template)
    """
    environment = os.environ | hub.variables | {"HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
    pinned = succeed([sys.executable, "-c", script, NAME], env=environment).split()
    assert pinned == [f"{NAME}:en@train#{commit}", f"{NAME}@{commit}", f"{NAME}@{commit}"]
    assert hub_id(pinned[0]) == (NAME, "en", "train", commit)


def test_a_folder_named_teacher_reaches_the_job_as_a_path(dry, job, tmp_path, monkeypatch):
    monkeypatch.chdir(job["teacher.path"].parent)
    dry({"teacher.path": "teacher", "data.tokenizer": "teacher"})
    config = yaml.safe_load(next(tmp_path.glob("jobs/experiments/*/*/train_1/code/config.yaml")).read_text())
    assert (config["teacher"]["path"], config["data"]["tokenizer"]) == (str(job["teacher.path"]), "teacher")
