"""Whether uneven requests cost more together than apart, and how the cost grows with a recurrent model's answers.

The models have four small layers. A time is the best of the rounds, and the memory is the growth of the rank's peak.
"""

import argparse
import ctypes
import tempfile
from pathlib import Path

import transformers
from generators import with_generator
from machine import held, now, processor, reset_peak

from nemo_kd.backends import ModelFiles
from nemo_kd.backends.sampling import Generator, Request, Sampling

SIZES = {"vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 4, "max_position_embeddings": 8192}
ATTENDING = SIZES | {"intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 32, "mamba_chunk_size": 32}
MODELS = {
    "Llama": transformers.LlamaConfig(**ATTENDING),
    "Mamba-2": transformers.Mamba2Config(**SIZES, num_heads=8, state_size=32, n_groups=1, chunk_size=32),
    "Bamba": transformers.BambaConfig(**ATTENDING, **MAMBA, attn_layer_indices=[1, 3]),
}
SHORT = [Request([5] * (8 + number % 24), 64) for number in range(63)]
# As at the end of `data.seq_length`, where each length of prompt leaves its answer another limit.
CUT_OFF = [request._replace(limit=72 - len(request.prompt)) for request in SHORT]


def one_long(length: int) -> list[list[Request]]:
    return [[*SHORT, long := Request([5] * length, 64)], SHORT, [long]]


def tenfold(length: int) -> list[list[Request]]:
    return [[Request([5] * 8, limit)] * 8 for limit in (10 * length, length)]


# The requests, and then those that they are compared with.
CASES = [
    ("63 short prompts and one of 8,000 tokens, against both apart", "Llama", "megatron", one_long(8000)),
    ("The same with one of 1,500", "Llama", "transformers", one_long(1500)),
    ("The same with one of 1,500", "Bamba", "transformers", one_long(1500)),
    ("24 different limits, against one limit", "Llama", "transformers", [CUT_OFF, SHORT]),
    ("24 different limits, against one limit", "Bamba", "transformers", [CUT_OFF, SHORT]),
    ("Answers of 1,000 tokens, against 100", "Mamba-2", "megatron", tenfold(100)),
    ("Answers of 1,000 tokens, against 100", "Mamba-2", "transformers", tenfold(100)),
]


def costs(generator: Generator, _: ModelFiles, batches: list[list[Request]], rounds: int) -> list[list[float]]:
    """The seconds and the MB of each batch."""
    from nemo_kd.portable.speed import faster_kernels

    def cost(requests: list[Request]) -> tuple[float, float]:
        ctypes.CDLL(None).malloc_trim(0)  # else it would reuse what earlier work has left in the heap
        reset_peak()
        before, started = held(peak=False), now()
        generator.answer(requests, Sampling())
        return now() - started, (held(peak=True) - before) / 1e6

    with faster_kernels():
        measured = [list(map(cost, batches)) for _ in range(rounds + 1)][1:]
    return [list(map(min, zip(*each, strict=True))) for each in zip(*measured, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{processor()}\n| Case | Model | Backend | Seconds | Ratio | MB | Ratio |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, config in MODELS.items():
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(scratch, name))
        for name, model, backend, batches in CASES:
            keys = {"teacher.backend": backend, "cache_dir": f"{scratch}/cache"}
            whole, *parts = with_generator(Path(scratch, model), keys, costs, batches, rounds)
            pairs = zip(whole, map(sum, zip(*parts, strict=True)), strict=True)
            cells = [f"{own:.3g} | {own / other:.2f}×" for own, other in pairs]
            print(f"| {name} | {model} | {backend} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    import growth  # a rank finds its function by the name of the module

    growth.main()
