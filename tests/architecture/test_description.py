import subprocess
import sys
from dataclasses import replace

import pytest

from nemo_kd.architecture import pair_layers
from tests.checkpoints.helpers import small_architecture


def test_settings_without_effect_do_not_tell_models_apart():
    learned = small_architecture(position_embedding_type="learned_absolute")
    assert replace(learned, rotary_base=5e5, moe_router_topk=4, mamba_state_dim=3) == learned
    assert small_architecture(rotary_base=5e5) != small_architecture()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"num_query_groups": 3}, "must divide the 4 heads"),
        ({"rotary_percent": 50}, "at most 1"),
        ({"num_moe_experts": 1}, "more than the 1 experts"),
        ({"hybrid_override_pattern": "*-"}, "for each of 4 layers"),
        ({"hybrid_override_pattern": "MMMM", "mamba_num_heads": 3}, "must divide the 3 Mamba heads"),
    ],
)
def test_impossible_models(changes, message):
    (problem,) = small_architecture(**changes).problems()
    assert message in problem


def test_pairs_follow_what_each_layer_holds():
    hybrid = pair_layers(small_architecture(num_layers=2, hybrid_override_pattern="M-", mamba_head_dim=4))
    assert [name.removeprefix("decoder.layers.") for name in hybrid] == [
        *("embedding", "0", "0.mixer", "0.mixer.out_proj"),
        *("1", "1.pre_mlp_layernorm", "1.mlp", "1.mlp.linear_fc2", "decoder.final_layernorm"),
    ]
    assert not any("fc2" in name for name in pair_layers(small_architecture(num_moe_experts=2)))


def test_the_package_needs_no_torch():
    script = (
        "import sys, nemo_kd.architecture.families, nemo_kd.convert, nemo_kd.describe; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
