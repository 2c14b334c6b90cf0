from dataclasses import dataclass, replace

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


@pytest.mark.parametrize("fields", [{"num_moe_experts": 4}, {"hybrid_override_pattern": "M*-" * 10}])
def test_only_dense_models_are_pruned(fields):
    arch = replace(ARCH, **fields)
    assert PruneConfig().pruned_architecture(arch) == arch
    with pytest.raises(UserError, match="Only dense"):
        PruneConfig(num_layers=2).pruned_architecture(arch)


def test_a_calibration_size_needs_its_axis():
    assert not list(PruneConfig(**PruneConfig().model_dump()).problems())
    assert not list(PruneConfig(num_layers=2, depth_tokens=9).problems())
    (problem,) = PruneConfig(num_layers=2, width_tokens=9).problems()
    assert "student.prune.width_tokens=9" in problem.text


def test_a_setting_that_pruning_has_not_heard_of_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Later(type(ARCH)):
        logit_cap: float | None = None

    assert PruneConfig(num_layers=2).pruned_architecture(Later(**vars(ARCH))).num_layers == 2
    with pytest.raises(UserError, match="logit_cap"):
        PruneConfig(num_layers=2).pruned_architecture(Later(**vars(ARCH), logit_cap=30))


@pytest.mark.parametrize("keys", ["student.prune.refit=false", "student.prune.num_layers=null student.path=a"])
def test_the_demos_short_refit_stands_in_nobodys_way(keys):
    (request,) = read_command_line(["recipe=demo", *keys.split()], "train", "", RunConfig)
    assert request.mistakes == []
    assert Composer(RunConfig).compose({})[0]["student"]["prune"]["refit_tokens"] == 4096
