"""Markers in the data, the system prompt and a variable reach nobody who couldn't read them before."""

import stat
import subprocess
import sys

import numpy as np
import pytest
import transformers

from nemo_kd import generate, record, train
from tests.checkpoints.helpers import edit_json
from tests.data.helpers import jsonl, save_tokenizer
from tests.launching.test_chains import states
from tests.permissions import umask
from tests.tiny import tiny_hf
from tests.training_runs import arguments, run_train, succeed

pytestmark = pytest.mark.stack

DATA, PROMPT, PASSWORD = "qzdataqz", "qzpromptqz", "qzpasswordqz"


@pytest.fixture
def private(tmp_path):
    """The keys of a run on data of mode 0600, and each marker as text and as tokens."""
    model = save_tokenizer(tiny_hf(tmp_path / "model", tokens=400, num_hidden_layers=1, eos_token_id=1))
    edit_json(model / "tokenizer_config.json", name_or_path=str(model), special_tokens_map_file=str(model / "map.json"))
    rows = [{"prompt": f"{DATA} {number}", "completion": f"{number} {DATA}"} for number in range(20)]
    jsonl(tmp_path / "rows.jsonl", rows).chmod(0o600)
    keys = {
        "teacher.path": model,
        "student.path": model,
        "teacher.system_prompt": PROMPT,
        "cache_dir": tmp_path / "cache",
    }
    keys |= {"data.path": tmp_path / "rows.jsonl", "data.val_fraction": 0.2, "data.seq_length": 64}
    keys |= {"data.global_batch_size": 2, "trainer.max_steps": 1, "trainer.accelerator": "cpu"}
    encode = transformers.AutoTokenizer.from_pretrained(model).encode
    ids = [encode(text, add_special_tokens=False)[1:] for text in (DATA, PROMPT)]
    markers = [np.array(each, dtype).tobytes() for each in ids for dtype in ("u2", "i4", "i8")]
    with umask(0o022):
        yield keys, markers + [text.encode() for text in (DATA, PROMPT, PASSWORD)]


def open_to_others(folder):
    for path in folder.iterdir():
        if path.is_symlink():
            continue
        if path.is_dir():
            yield from open_to_others(path) if path.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) else ()
        elif path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            yield path


def holding(markers, files):
    return [file for file in files if file.is_file() and any(marker in file.read_bytes() for marker in markers)]


@pytest.mark.slurm
def test_a_launch_and_its_run(private, slurm, tmp_path):
    (keys, markers), run = private, tmp_path / "run"
    keys |= {"out_dir": run, "student.lora.rank": 2, "log.wandb_project": "tests", "on_policy.max_new_tokens": 4}
    keys |= {"executor": "slurm", "executor.job_dir": tmp_path / "jobs", "executor.jobs": 2}
    keys |= {"executor.prepare.enabled": False, "executor.env.PGPASSWORD": PASSWORD}
    keys |= {"executor.env.DATABASE_URL": f"postgres://bob:{PASSWORD}@127.0.0.1/db"}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": str(tmp_path / "wandb")}
    printed = ""
    for more in ({"dry_run": True}, {}):
        command = [sys.executable, "-m", "nemo_kd.launch", *arguments(keys, more)]
        result = subprocess.run(command, env=slurm | offline, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert PASSWORD not in result.stdout + result.stderr
        printed = result.stdout + result.stderr  # a dry run is asked to show an example
    numbers = printed.partition("To stop the chain: scancel ")[2].split()[:2]
    assert states(slurm, [(number, None) for number in numbers]) == ["CANCELLED", "COMPLETED"]  # finishing ends it
    printed += "".join(succeed(["scontrol", "show", "job", number], env=slurm) for number in numbers)

    assert not [marker for marker in markers if marker in printed.encode()]
    assert {"samples.jsonl", "report.html", "tokens", "variables.sh"} <= {
        file.name for file in holding(markers, tmp_path.rglob("*"))
    }
    assert holding(markers, open_to_others(tmp_path)) == []
    assert {run / "metrics.jsonl", run / "hf/model.safetensors"} <= set(open_to_others(tmp_path))

    (sent,) = run.glob("wandb/offline-run-*/*.wandb")
    published = [file for name in ("hf", "adapter", "base", "wandb/latest-run/files") for file in run.glob(f"{name}/*")]
    assert holding([*markers, str(tmp_path).encode(), sys.prefix.encode()], [sent, *published]) == []


def test_a_closed_folder_above_the_data_guards_no_log(private, tmp_path, capsys):
    keys, _ = private
    keys["data.path"].chmod(0o644)
    run = run_train(tmp_path / "run", keys, {"teacher.system_prompt": None})
    assert DATA not in "".join(capsys.readouterr()) and run / "samples.jsonl" in open_to_others(run)

    keys["data.path"].chmod(0o600)
    assert not holding([DATA.encode()], open_to_others(run_train(run, keys, {"teacher.system_prompt": None})))
    keys["data.path"].chmod(0o644)
    (run / "report.html").unlink()
    run_train(run, keys, {"teacher.system_prompt": None, "trainer.max_steps": 2, "log.samples": 0})
    assert not holding([DATA.encode()], open_to_others(run))


def test_a_sweep_over_prompts_keeps_them_out_of_its_log(private, tmp_path, capsys):
    keys, markers = private
    swept = {"teacher.system_prompt": f"{PROMPT}a,{PROMPT}b", "out_dir": tmp_path / "sweep", "log.samples": 0}
    assert train.main(["--multirun", *arguments(keys, swept)]) == 0
    assert PROMPT not in "".join(capsys.readouterr()) and holding(markers, open_to_others(tmp_path)) == []
    assert f"{PROMPT}b" in (tmp_path / "sweep/compare.html").read_text()


def test_a_recording_and_generated_answers(private, tmp_path, capsys):
    keys, markers = private
    assert record.main(arguments(keys, {"teacher.logits": tmp_path / "logits", "student.path": None})) == 0
    options = ["--data", str(keys["data.path"]), "--out", str(tmp_path / "out/answers.jsonl"), "--max-new-tokens", "2"]
    assert generate.main([str(keys["teacher.path"]), *options, f"teacher.system_prompt={PROMPT}"]) == 0
    assert not [marker for marker in markers if marker in "".join(capsys.readouterr()).encode()]
    assert holding(markers, open_to_others(tmp_path)) == []
    assert list(tmp_path.glob("logits/shard_*")) and not list(open_to_others(tmp_path / "out"))[1:]
    assert not [file for file in open_to_others(tmp_path) if file.match("shard_*")]
