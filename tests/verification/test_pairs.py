"""Every two features meet in a case of `make test`, unless the product refuses them together."""

import itertools

import pytest

from nemo_kd import record, train
from nemo_kd.verification.check import arguments_for, write_inputs
from tests.verification.features import ALTERNATIVES, KEYS, combined, features_of
from tests.verification.matrix import ON_EVERY_CHANGE

# With a part of the message.
REFUSED = {
    ("Mamba", "VPP"): "Mamba stack, which has no parallel.vpp",
    ("Mamba", "packed"): "Mamba stack, which has no data.pack",
    ("Mamba", "full recompute"): "on a student that is a Mamba stack",
    ("Mamba", "selective recompute"): "on a student that is a Mamba stack",
    ("Mamba", "LoRA"): "can't adapt a student that is a Mamba stack",
    ("Mamba", "token rows"): "can't adapt a student that is a Mamba stack",
    ("experts", "TP"): "trains experts only with parallel.sp=true",
    ("quantized", "Mamba"): "Only dense transformers",
    ("quantized", "experts"): "Only dense transformers",
    ("quantized", "VPP"): "no quantizer state under interleaving",
    ("quantized", "LoRA"): "can't be used with student.quantize",
    ("quantized", "token rows"): "can't be used with student.quantize",
    **{("transformers student", axis): "whose layers can't be split" for axis in ("TP", "SP", "PP", "VPP", "CP")},
    ("transformers student", "quantized"): "choose a student of a native family",
    ("pairs", "recorded teacher"): "holds no hidden states",
    ("pairs", "own prompt"): "teacher.system_prompt",
    ("pairs", "cross-tokenizer"): "teacher.cross_tokenizer",
    ("recorded teacher", "on-policy"): "needs a teacher that can read the student's answers",
    ("recorded teacher", "cross-tokenizer"): "which holds one vocabulary",
    ("recorded teacher", "top-p"): "is cut down already",
    ("served teacher", "pairs"): "holds no hidden states",
    ("served teacher", "cross-tokenizer"): "needs whole distributions",
    ("served teacher", "top-p"): "needs more than the top entries",
    ("served teacher", "temperature"): "needs more than the top entries",
    ("served teacher", "FP8"): "has no effect without teacher.path",
    ("several teachers", "pairs"): "need a single teacher",
    ("no teacher", "FP8"): "has no effect without teacher.path",
    ("no teacher", "pairs"): "with balancer.alpha=0",
    ("no teacher", "on-policy"): "need a teacher to judge",
    ("no teacher", "own prompt"): "without a teacher",
    ("no teacher", "cross-tokenizer"): "without teacher.path",
    ("no teacher", "top-k"): "without a teacher",
    ("no teacher", "top-p"): "without a teacher",
    ("no teacher", "temperature"): "without a teacher",
}


def pairs_in(features):
    return set(map(frozenset, itertools.combinations(features, 2)))


def checked_pairs(case):
    """Rounding in bf16 would hide a small fault between two other features, and one truncation may hide the other."""
    features, truncations = features_of(case), frozenset({"top-k", "top-p"})
    pairs = pairs_in(features - truncations) | {truncations} if truncations <= features else pairs_in(features)
    return {pair for pair in pairs if "bf16" in pair or not case.bf16}


def test_every_pair_meets_or_is_refused():
    possible = pairs_in(KEYS).difference(*map(pairs_in, ALTERNATIVES), map(frozenset, REFUSED))
    met = set().union(*map(checked_pairs, ON_EVERY_CHANGE))
    assert sorted(map(sorted, possible - met)) == []
    assert met <= possible


@pytest.mark.parametrize(
    "pair",
    [pytest.param(pair, marks=[pytest.mark.stack] * ("top-p" in pair or "quantized" in pair)) for pair in REFUSED],
    ids=", ".join,
)
def test_a_pair_that_no_case_has_is_refused(pair, tmp_path, monkeypatch, capsys):
    case = combined(", ".join(pair))
    assert set(pair) <= features_of(case)
    monkeypatch.chdir(tmp_path)
    write_inputs(case, tmp_path)
    arguments = [*arguments_for(case, tmp_path), "trainer.accelerator=cpu"]
    if pair == ("recorded teacher", "top-p"):  # only a recording that exists is refused for it
        assert record.main([each for each in arguments if "top_p" not in each]) == 0
    assert train.main([*arguments, "dry_run=true"]) == 2
    assert REFUSED[pair] in capsys.readouterr().err
