from dataclasses import replace

import pytest

from nemo_kd.architecture import Architecture
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.compose import Composer
from nemo_kd.config.prune import PruneConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import UserError

ARCH = Architecture(
    num_layers=30,
    hidden_size=576,
    ffn_hidden_size=1536,
    num_attention_heads=9,
    num_query_groups=3,
    kv_channels=64,
    vocab_size=50,
    max_positions=128,
)


@pytest.mark.parametrize(
    ("source_groups", "keys", "expected"),
    [
        (3, {"num_attention_heads": 6}, (6, 3)),
        (3, {"num_query_groups": 2}, (6, 2)),
        (3, {"num_attention_heads": 2, "num_query_groups": 1}, (2, 1)),
        (9, {"num_attention_heads": 4}, (4, 4)),
        (9, {"num_query_groups": 4}, (4, 4)),
    ],
)
def test_heads_and_groups_follow_each_other(source_groups, keys, expected):
    arch = PruneConfig(**keys).pruned_architecture(replace(ARCH, num_query_groups=source_groups))
    assert (arch.num_attention_heads, arch.num_query_groups, arch.kv_channels) == (*expected, 64)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_layers": 31, "hidden_size": 600}, r"(?s)num_layers=31.*at most 30.*hidden_size=600.*at most 576"),
        ({"num_attention_heads": 4}, "num_attention_heads=4.*Choose from 3, 6, 9"),
        ({"num_attention_heads": 9, "num_query_groups": 1}, "Choose from 1, 2, 3"),
    ],
)
def test_impossible_sizes_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        PruneConfig(**keys).pruned_architecture(ARCH)


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({}, {"num_experts": 2}, "num_experts=2 can't be cut in this model. Choose from .*num_layers"),
        ({"num_moe_experts": 4}, {"num_experts": 1}, "doesn't suit the router. Keep at least 2"),
        ({"num_moe_experts": 4}, {"num_experts": 5}, "Choose at most 4"),
        ({"hybrid_override_pattern": "M*-" * 10}, {"hidden_size": 512}, "can't be cut in this model"),
    ],
)
def test_an_axis_that_the_model_lacks_is_refused(fields, keys, message):
    with pytest.raises(UserError, match=message):
        PruneConfig(**keys).pruned_architecture(replace(ARCH, **fields))


def test_a_calibration_size_needs_its_axis():
    assert not list(PruneConfig(**PruneConfig().model_dump()).problems())
    assert not list(PruneConfig(num_layers=2, depth_tokens=9).problems())
    (problem,) = PruneConfig(num_layers=2, width_tokens=9).problems()
    assert "student.prune.width_tokens=9" in problem.text


@pytest.mark.parametrize("keys", ["student.prune.refit=false", "student.prune.num_layers=null student.path=a"])
def test_the_demos_short_refit_stands_in_nobodys_way(keys):
    (request,) = read_command_line(["recipe=demo", *keys.split()], "train", "", RunConfig)
    assert request.mistakes == []
    assert Composer(RunConfig).compose({})[0]["student"]["prune"]["refit_tokens"] == 4096
