"""Input that would take for ever is refused, and settings that are unlikely to be meant are warned of."""

import json
import shutil

import pytest
import yaml

from nemo_kd import convert, evaluate, prune, train
from nemo_kd.files.text import read_yaml
from tests.training_runs import arguments

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 10}]}}\n" for n in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))
INTERPOLATIONS = "a0: x\n" + "".join(f"a{n}: {f'${{a{n - 1}}}' * 10}\n" for n in range(1, 12))


@pytest.fixture
def told(job, tmp_path, capsys):
    def told(keys, *flags, status=2):
        assert train.main([*flags, *arguments(job, {"out_dir": tmp_path / "run", "dry_run": True}, keys)]) == status
        return capsys.readouterr().err

    return told


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "over 100,000 values"),
        (MERGES, "over 100,000 values"),
        (CHAIN, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        ("a: " + "[" * 100_000, "nested too deeply"),
        (INTERPOLATIONS, "interpolations take over 3 seconds"),
        ("defaults: [nemo_kd_users_file]", "includes itself"),
    ],
    ids=["aliases", "merges", "chain", "cycle", "deep", "interpolations", "includes"],
)
def test_a_config_file_that_explodes(told, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in told({}, "--config-name", str(tmp_path / "mine.yaml"))


def test_ordinary_aliases_and_a_long_blend_are_read(tmp_path):
    text = f"base: &base {{lr: 1}}\noptim: {{<<: *base}}\npath: {json.dumps([0.5, 'a'] * 5000)}"
    (tmp_path / "mine.yaml").write_text(text)
    assert read_yaml(tmp_path / "mine.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}", "takes over 2 seconds"),
        ("{{ 'long' * 2000000 }}", "writes 8,000,000 characters"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ],
)
def test_a_template_that_explodes(told, tmp_path, template, message):
    (tmp_path / "mine.jinja").write_text(template)
    assert message in told({"data.chat_template": tmp_path / "mine.jinja"})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("parallel.pp", 10**6, "less than or equal to 1024"),
        ("trainer.devices", 10**6, "less than or equal to 1024"),
        ("data.seq_length", 10**12, "less than or equal to 16777216"),
        ("data.global_batch_size", 10**12, "less than or equal to 16777216"),
        ("trainer.max_steps", 10**400, "less than 2^63"),
        ("loss.layers", "[" * 3000, "nested more than 64 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_key_beyond_its_limit(told, key, value, message):
    assert key in (text := told({key: value})) and message in text


def test_a_tokenizers_config_that_is_nested_deeply(told, job, tmp_path):
    teacher = shutil.copytree(job["teacher.path"], tmp_path / "teacher")
    (teacher / "tokenizer_config.json").write_text('{"a":' * 5000 + "1" + "}" * 5000)
    assert "nested too deeply" in told({"teacher.path": teacher}, status=0)  # rows of ids need no tokenizer


@pytest.mark.parametrize(
    "key",
    ["out_dir", "cache_dir", "teacher.path", "data.tokenizer", "data.chat_template", "distill_file"],
)
def test_a_home_folder_that_does_not_exist(told, key):
    assert "no user or home folder ~nosuchuser" in told({key: "~nosuchuser/x"})


def test_the_other_commands_have_the_same_limits(job, capsys, tmp_path):
    model, data = str(job["teacher.path"]), str(job["data.path"])
    for main, argv, message in [
        (convert.main, [model, "~nosuchuser/x", "--to", "hf"], "no user"),
        (prune.main, [model, "~nosuchuser/x", "--num-layers", "1"], "no user"),
        (evaluate.main, ["~nosuchuser/x", "--data", data], "no user"),
        (prune.main, [model, str(tmp_path / "x"), "--num-layers", "1", "--seq-length", str(10**12)], "16,777,216"),
        (evaluate.main, [model, "--data", data, "--seq-length", str(10**12)], "16777216"),
        (convert.main, [model, str(tmp_path / "x"), "--to", "megatron", "--pp", "1000000"], "1000000"),
    ]:
        assert main(argv) == 2 and message in capsys.readouterr().err, argv


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.seq_length": 100_000}, "data.seq_length=100000 is above the teacher's"),
        (
            {"optim.warmup_steps": 60, "optim.lr": 1},
            "longer than trainer.max_steps=6, so the learning rate only reaches 0.1 ",
        ),
    ],
)
def test_warnings(told, keys, message):
    assert message in told(keys, status=0) and message[:10] not in told({}, status=0)
