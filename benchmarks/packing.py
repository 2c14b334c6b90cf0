"""What packing costs: a model's forward and backward pass over the same examples, in a batch and packed.

The model is built as `train` builds it, and its head is left out, so that attention has its largest share of the time.
Each row has the median of alternating rounds, and the median of its ratio to the batch within a round. Products use
torch's own library, as with `NEMO_KD_ONEDNN=0`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from machine import processor
from torch.utils.data import default_collate

from nemo_kd import portable
from nemo_kd.architecture import Architecture
from nemo_kd.data.batching.samples import make_sample
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.building import build
from nemo_kd.modeling.forward import run_layers
from nemo_kd.modeling.spec import ModelSpec, nemo_config

TOKENS, VOCABULARY = 2048, 1024
# Two layers of those shapes' students in `shapes.py`. More would give the same ratios, in fewer rounds.
MODELS = {"head": (2, 256, 768, 4, 2), "long": (2, 576, 1536, 9, 3)}
UNEVEN = [32, 224, 64, 192, 96, 160, 112, 144] * 2
# For each sequence, the lengths of its examples. The first layout is the one that the others are compared with.
LAYOUTS = {
    "A batch of 16 × 128": [[128]] * 16,
    "16 × 128, packed": [[128] * 16],
    "16 × 128, packed into two sequences": [[128] * 8] * 2,
    "16 of 32 to 224, packed": [UNEVEN],
    "One example of 2,048": [[TOKENS]],
}


def make_batch(rows: list[list[int]]) -> Batch:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS).reshape(len(rows), -1)
    samples = [
        make_sample(len(ids), ids, ids, np.cumsum([0, *row[:-1]])) for ids, row in zip(tokens, rows, strict=True)
    ]
    return Batch.from_loader(default_collate(samples), sequence_parallel=False)


def make_model(sizes: tuple[int, ...], packed: bool) -> Any:
    layers, width, neurons, heads, groups = sizes
    architecture = Architecture(
        num_layers=layers,
        hidden_size=width,
        ffn_hidden_size=neurons,
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=width // heads,
        vocab_size=VOCABULARY,
        max_positions=TOKENS,
    )
    config = nemo_config(architecture, "bfloat16" if torch.cuda.is_available() else "float32")
    config.gradient_accumulation_fusion = False  # it needs the buffers of Megatron's data parallelism
    (model,) = build(ModelSpec(role="student", config=config, packed=packed), None)
    return model.cuda()


def timer(model: Any, batch: Batch) -> Callable[[], float]:
    def seconds() -> float:
        model.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        run_layers(model, None, batch).square().mean().backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    portable.install()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    from megatron.core import parallel_state  # only after `nemo_kd.modeling`, which imports Megatron-Core safely

    parallel_state.initialize_model_parallel()

    print(f"{processor()}\n\n| Shape | Examples | Seconds | Time |\n|---|---|---|---|", flush=True)
    batches = {name: make_batch(rows) for name, rows in LAYOUTS.items()}
    for shape in options.shapes:
        models = {packed: make_model(MODELS[shape], packed) for packed in (False, True)}
        timers = {name: timer(models[batch.example_lengths is not None], batch) for name, batch in batches.items()}
        _, *rounds = [[run() for run in timers.values()] for _ in range(1 + options.rounds)]  # one warms up
        for column, name in enumerate(timers):
            seconds = statistics.median(times[column] for times in rounds)
            ratio = statistics.median(times[column] / times[0] for times in rounds)
            print(f"| `{shape}` | {name} | {seconds:.3g} | {ratio:.2f}× |", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
