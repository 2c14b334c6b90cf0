import argparse
import json
import shutil

import torch
import transformers

from nemo_kd import convert
from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import Identity

LANGUAGE_MODELS = [
    "hf_llama",
    "nemo2_llama",
    "megatron_core_llama_tp2_pp2",
    "megatron_dist_llama",
    "megatron_legacy_gpt2_tp2_pp2",
]
REWARD_MODELS = ["megatron_legacy_reward_tp2_pp2", "megatron_core_reward_tp2_pp1"]
TOKENS = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(0))


def small_architecture(**changes):
    sizes = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
    sizes |= {"num_query_groups": 2, "kv_channels": 4, "vocab_size": 50, "max_positions": 32}
    return Architecture(**sizes | changes)


def random_model(architecture=None, *, dtype=torch.float32, kind="lm", head=None, seed=0):
    architecture, head = architecture or small_architecture(), head or {}
    generator = torch.Generator().manual_seed(seed)
    shapes = tensor_shapes(architecture) | head
    tensors = {name: (0.3 * torch.randn(shape, generator=generator)).to(dtype) for name, shape in shapes.items()}
    return Model(
        architecture=architecture, tensors=tensors, dtype=dtype, kind=kind, head=head, identity=Identity(str(seed))
    )


def assert_same(actual, expected):
    assert (actual.architecture, actual.kind, actual.dtype) == (expected.architecture, expected.kind, expected.dtype)
    assert set(actual.tensors) == set(expected.tensors)
    for name in expected.tensors:
        ours, theirs = actual.tensors[name], expected.tensors[name]
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name


def hf_logits(folder, tokens=TOKENS, auto_class=transformers.AutoModelForCausalLM, strict=True):
    model, loading = auto_class.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not (strict and any(loading.values())), loading
    with torch.no_grad():
        return model(tokens).logits


@torch.no_grad()
def packed_logits(folder, tokens=TOKENS, before_each_linear=None):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(loading.values()), loading
    model(tokens)  # the first pass unpacks the weights, and later ones take another path
    for name, layer in model.named_modules():
        if before_each_linear and name.endswith("_proj"):
            layer.register_forward_pre_hook(before_each_linear)
    return model(tokens).logits.float()


def run_convert(*arguments):
    return convert.main([str(argument) for argument in arguments])


def edit_json(file, **changes):
    """A change to `...` removes the key."""
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def writable_copy(source, destination):
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    for folder in [destination, *destination.rglob("*/")]:
        folder.chmod(0o755)
    return destination


def load_rank(file):
    """With torch's own reader, so this also shows that what we write is a `torch.save` file."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(file, weights_only=True, mmap=False)


def edit_ranks(folder, edit, pattern="*"):
    for file in sorted(folder.glob(f"*/mp_rank_{pattern}/model_optim_rng.pt")):
        content = load_rank(file)
        edit(content)
        torch.save(content, file)
