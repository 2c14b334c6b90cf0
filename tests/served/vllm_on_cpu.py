"""`vllm serve` on a CPU, in float32 and on loopback, from vLLM's wheel for CUDA.

    .venv-vllm/bin/python tests/served/vllm_on_cpu.py MODEL_FOLDER --port N [other flags of vllm serve]

That wheel has the Python of vLLM's CPU backend but not its C++ kernels, so plain torch stands in for them.
"""

import importlib.metadata
import os
import sys
import tempfile

import torch

DEFAULTS = [
    "--dtype=float32",
    "--enforce-eager",
    '--compilation-config={"custom_ops": ["none"]}',  # vLLM's own torch for norms, activations and rotary embeddings
    f"--kv-cache-memory-bytes={2**29}",
]


def find_slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is (blocks, heads, tokens in a block, head size)."""
    block_size = key_cache.shape[2]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    plain = {"causal": True, "sliding_window": -1, "softcap": 0, "alibi_slopes": None, "s_aux": None}
    assert all(options[name] == value for name, value in plain.items()), "Only plain causal attention is written."
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        new = slice(starts[request], starts[request + 1])
        positions = torch.arange(length)
        blocks, offsets = block_table[request, positions // key_cache.shape[2]], positions % key_cache.shape[2]
        inputs = query[new], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets]
        visible = positions <= positions[new.start - new.stop :, None]
        output[new] = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in inputs), attn_mask=visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def use_cpu():
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # the worker stays in the engine's process, which saves an import
        TORCH_COMPILE_DISABLE="1",  # the sampler would compile, even in eager mode
    )
    # vLLM chooses its platform at import, by the name of its version.
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: version(name) + ("+cpu" if name == "vllm" else "")

    from vllm import _custom_ops as kernels
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.silu_and_mul = None  # looked up, but never called
    torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
    kernels.cpu_attn_get_scheduler_metadata = lambda **_: None
    kernels.cpu_attn_reshape_and_cache = store
    kernels.cpu_attention_with_kv_cache = attend
    # torch's TCP store listens on every interface, whatever address it is given.
    UniProcExecutor._distributed_args = lambda self: (f"file://{tempfile.mkstemp()[1]}", 0, 0)


use_cpu()  # also in the engine's process, which imports this file again

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[1:] = ["serve", sys.argv[1], *DEFAULTS, *sys.argv[2:], "--host=127.0.0.1"]
    with tempfile.TemporaryDirectory(prefix="vllm_on_cpu_") as os.environ["TMPDIR"]:  # the engine leaves its store
        main()
