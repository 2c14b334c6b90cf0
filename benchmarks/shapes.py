"""The shapes that the benchmarks share, as Hugging Face folders with random weights."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

STEPS = 12 if torch.cuda.is_available() else 4


class Shape(NamedTuple):
    length: int
    batch: int
    student: tuple[int, int, int, int, int]  # layers, width, neurons, heads, groups
    teacher: tuple[int, int, int, int, int]
    vocabulary: int = 49152
    precision: str = "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[self.precision]


SHAPES = {
    "head": Shape(1024, 2, (4, 256, 768, 4, 2), (6, 384, 1024, 6, 2)),
    "long": Shape(2048, 1, (8, 576, 1536, 9, 3), (8, 960, 2560, 15, 5)),
    "smol": Shape(512, 2, (30, 576, 1536, 9, 3), (32, 960, 2560, 15, 5)),
    "llama": Shape(2048, 2, (16, 2048, 8192, 32, 8), (28, 3072, 8192, 24, 8), 128256, "bf16"),  # 3.2's 1B and 3B
}
FOR_THIS_MACHINE = ["llama"] if torch.cuda.is_available() else ["head", "long", "smol"]


def write_inputs(shape: Shape, folder: Path) -> list[str]:
    """Both models and the rows of a few steps, unless they are there. Returns the keys that `train` needs."""
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    if not (folder / "rows.jsonl").exists():
        for role in ("student", "teacher"):
            sizes = dict(zip(names, getattr(shape, role), strict=True))
            config = transformers.LlamaConfig(vocab_size=shape.vocabulary, tie_word_embeddings=True, **sizes)
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                transformers.LlamaForCausalLM(config).to(shape.dtype).save_pretrained(folder / role)
        torch.cuda.empty_cache()
        rows = torch.randint(shape.vocabulary, (STEPS * shape.batch, shape.length + 1)).tolist()
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return [
        *(f"{role}.path={folder / role}" for role in ("student", "teacher")),
        *(f"data.{key}_batch_size={shape.batch}" for key in ("micro", "global")),
        *(f"data.path={folder / 'rows.jsonl'}", f"data.seq_length={shape.length}", "data.val_fraction=0"),
        *(f"cache_dir={folder / 'cache'}", f"trainer.max_steps={STEPS}", f"trainer.precision={shape.precision}"),
    ]


def read_rows(folder: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["input_ids"] for line in (folder / "rows.jsonl").read_text().splitlines()])
