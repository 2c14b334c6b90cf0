from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nemo_kd.checkpoints import open_model
from nemo_kd.errors import UserError
from nemo_kd.pruning.calibration import batched, calibration_documents
from tests.pruning.helpers import TOKENS, hf_logits, our_logits, sample
from tests.tiny import YARN, tiny_hf

pytestmark = pytest.mark.stack
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "hidden_act": "relu"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rope_theta": 50.0}),
        ("mistral", {}),  # a sliding window
        ("qwen2", {}),  # QKV bias
        ("qwen3", {}),  # QK norm, and heads wider than hidden / heads
        ("nemotron", {}),  # zero-centred LayerNorm, squared ReLU, partial RoPE
        ("gpt2", {}),  # learned positions
        *((family, {}) for family in ("gemma2", "gemma3_text", "phi3")),
        ("smollm3", {"rope_scaling": YARN, "rope_theta": 100.0}),
        ("qwen2", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "attention_factor": 0.8}}),
    ],
)
def test_logits_equal_those_of_transformers(tmp_path, family, overrides):
    folder = tiny_hf(tmp_path, family, **overrides)
    assert_close(our_logits(open_model(str(folder))), hf_logits(folder), atol=1e-4, rtol=0)


def test_interleaved_rope_equals_plain_rope_on_reordered_rows(tmp_path):
    model = open_model(str(tiny_hf(tmp_path)))
    tensors = dict(model.tensors)
    for name in tensors:
        if "linear_qkv" in name:
            rows = tensors[name].view(2, 4, 8, 32)  # groups; two queries, key, value; channels; hidden
            rows[:, :3] = rows[:, :3, [0, 4, 1, 5, 2, 6, 3, 7]]
    interleaved = replace(model, tensors=tensors, architecture=replace(model.architecture, rotary_interleaved=True))
    assert_close(our_logits(interleaved), hf_logits(tmp_path), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba2", "mixtral"])
def test_packed_documents_are_apart_and_padding_is_left_out(tmp_path, family):
    row = TOKENS[0]
    packed = sample(row.tolist(), mask=[0] * 3 + [1] * 17 + [0] * 4, positions=[*range(9), *range(15)])
    folder = tiny_hf(tmp_path, family)
    expected = torch.cat([hf_logits(folder, row[None, :9]), hf_logits(folder, row[None, 9:20])])
    assert_close(our_logits(open_model(str(folder)), [packed]), expected, atol=1e-4, rtol=0)


def test_calibration_takes_its_budget_from_the_ends_of_documents():
    blank, prompted = sample([9] * 6, mask=[0] * 6), sample([1, 2, 3, 4, 5, 0], mask=[0, 0, 0, 1, 1, 0])
    (batch,) = batched(calibration_documents([blank, prompted, prompted, prompted], tokens=5, window=3))
    assert batch.tokens.tolist() == [[3, 4, 5], [4, 5, 0]]
    assert batch.loss_mask.tolist() == [[False, True, True], [True, True, False]]
    assert batch.real.tolist() == [[True] * 3, [True, True, False]]
    with pytest.raises(UserError, match="no counted token"):
        calibration_documents([blank], tokens=5)


def test_batches_are_bounded():
    documents = calibration_documents([sample([1] * length) for length in (1000, 1000, 1000, 3000, 10)], 10_000)
    assert [batch.real.sum(1).tolist() for batch in batched(documents)] == [[3000], [1000, 1000], [1000, 10]]
