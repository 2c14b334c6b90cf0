"""A few steps of models that are large enough to show a device's speed, and whether the memory plan holds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from nemo_kd.jobs.train.memory import rank_bytes
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.reading import read_rows
from nemo_kd.verification.check import planned, train_quietly

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_ROOM_FOR_LARGE = 20 * 2**30


class Workload(NamedTuple):
    """A micro-batch, and two Llama models."""

    length: int
    batch: int
    student: tuple[int, int, int, int, int]  # layers, width, neurons, heads, groups
    teacher: tuple[int, int, int, int, int]
    vocabulary: int = 49152
    precision: str = "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[self.precision]


SMALL = Workload(512, 2, (4, 256, 768, 4, 2), (4, 384, 1024, 6, 2), 8192)
LARGE = Workload(2048, 4, (4, 2048, 5632, 16, 4), (8, 2048, 5632, 16, 4), 32000)


class Measured(NamedTuple):
    mfu: float  # of the fastest step, against the rate of a large matrix product on the same device
    tokens_per_second: float
    planned_gb: float
    peak_gb: float  # of tensors on a GPU; of the whole process on a CPU


def shape_for(on_gpu: bool) -> Workload:
    if not on_gpu:
        return SMALL
    shape = LARGE if torch.cuda.get_device_properties(0).total_memory >= _ROOM_FOR_LARGE else SMALL
    return shape._replace(precision="bf16" if torch.cuda.is_bf16_supported(False) else "fp32")


def write_inputs(shape: Workload, folder: Path, steps: int, device: str = "cpu") -> list[str]:
    """Both models with random weights, and the rows, unless they are there. Returns the keys that `train` needs."""
    if not (folder / "rows.jsonl").exists():
        for role in ("student", "teacher"):
            sizes = dict(zip(_SIZES, getattr(shape, role), strict=True))
            config = transformers.LlamaConfig(vocab_size=shape.vocabulary, tie_word_embeddings=True, **sizes)
            with torch.device(device):
                transformers.LlamaForCausalLM(config).to(shape.dtype).save_pretrained(folder / role)
        rows = torch.randint(shape.vocabulary, (steps * shape.batch, shape.length + 1)).tolist()
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return [
        *(f"{role}.path={folder / role}" for role in ("student", "teacher")),
        *(f"data.{key}_batch_size={shape.batch}" for key in ("micro", "global")),
        *(f"data.path={folder / 'rows.jsonl'}", f"data.seq_length={shape.length}", "data.val_fraction=0"),
        *(f"cache_dir={folder / 'cache'}", f"trainer.max_steps={steps}", f"trainer.precision={shape.precision}"),
    ]


def measure(shape: Workload, folder: Path, overrides: Sequence[str] = (), steps: int = 4, ranks: int = 1) -> Measured:
    """The peak is the first rank's, and is reached in the second step, once the optimizer has its state."""
    run = RunFolder(folder / "run")
    keys = [*write_inputs(shape, folder, steps), f"out_dir={run.path}", "log.tensorboard=false", *overrides]
    train_quietly(plan := planned(keys, ranks), ranks)
    rows = read_rows(run.metrics)["train"].values()
    names = ("share_of_limit", "tokens_per_second", "peak_memory_gb")
    mfu, rate, peak = (max(row[name] for row in rows) for name in names)
    return Measured(mfu, rate, rank_bytes(plan, ranks) / 1e9, peak)
