"""Where no class holds a student, the user hears of it beforehand, with sizes that work."""

import re

import pytest

from nemo_kd import prune, train
from tests.checkpoints.helpers import run_convert
from tests.checkpoints.test_limits import dry_run
from tests.tiny import tiny_hf

BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    ("family", "settings", "key", "fault", "nearest"),
    [
        ("llama", BIASES, "prune.hidden_size=26", "transformers 5 won't load a Llama", "prune.hidden_size=2[48]"),
        ("gpt2", {}, "prune.hidden_size=26", "no hf/ is written", "prune.hidden_size=32"),
        ("gpt2", {}, "prune.num_attention_heads=2", "no hf/ is written", "prune.hidden_size=16"),
        ("mamba2", {}, "architecture.mamba_num_heads=7", "5 won't load a Mamba2", "architecture.mamba_num_heads=8"),
    ],
)
def test_a_dry_run_names_sizes_that_work(tmp_path, capsys, family, settings, key, fault, nearest):
    keys = [f"teacher.path={tiny_hf(tmp_path / 'teacher', family, **settings)}"]
    keys += ["student.architecture.hybrid_override_pattern=MM"] * (family == "mamba2")
    assert train.main(dry_run(tmp_path, *keys, f"student.{key}")) == 0
    warning = capsys.readouterr().err
    assert fault in warning and re.search(nearest, warning)
    for offer in re.search(r"4.57 and 5 are (.*)\.", warning)[1].split(", or "):
        sizes = dict(each.split("=") for each in [f"student.{key}", *offer.split()])
        assert train.main(dry_run(tmp_path, *keys, *map("=".join, sizes.items()))) == 0
        assert "The student trains, and" not in capsys.readouterr().err


def test_prune_and_convert_write_the_model_and_warn(tmp_path, capsys):
    source = tiny_hf(tmp_path / "source", **BIASES)
    (tmp_path / "rows.txt").write_text("a few words of text " * 20)
    flags = ["--hidden-size", "27", "--data", str(tmp_path / "rows.txt"), "--seq-length", "16"]
    assert prune.main([str(source), str(tmp_path / "cut"), *flags]) == 0
    assert "are --hidden-size=28, or --hidden-size=24." in capsys.readouterr().err
    assert run_convert(tmp_path / "cut", tmp_path / "again") == 0
    assert "transformers 5 won't load" in capsys.readouterr().err
