"""The shapes that the benchmarks share, as Hugging Face folders with random weights."""

import json
from pathlib import Path

import torch

from nemo_kd.backends import open_any
from nemo_kd.verification import trial
from nemo_kd.verification.trial import Workload

STEPS = 12 if torch.cuda.is_available() else 4
SHAPES = {
    "head": Workload(1024, 2, (4, 256, 768, 4, 2), (6, 384, 1024, 6, 2)),
    "long": Workload(2048, 1, (8, 576, 1536, 9, 3), (8, 960, 2560, 15, 5)),
    "smol": Workload(512, 2, (30, 576, 1536, 9, 3), (32, 960, 2560, 15, 5)),
    "llama": Workload(2048, 2, (16, 2048, 8192, 32, 8), (28, 3072, 8192, 24, 8), 128256, "bf16"),  # 3.2's 1B and 3B
}
FOR_THIS_MACHINE = ["llama"] if torch.cuda.is_available() else ["head", "long", "smol"]


def write_inputs(shape: Workload, folder: Path) -> list[str]:
    keys = trial.write_inputs(shape, folder, STEPS, "cuda" if torch.cuda.is_available() else "cpu")
    torch.cuda.empty_cache()
    return keys


def link_models(shape: Workload, folder: Path, student: str, teacher: str) -> None:
    """Hugging Face ids or folders, with random rows of the shape's batch."""
    for role, name in {"student": student, "teacher": teacher}.items():
        (folder / role).symlink_to(str(open_any(name).path))
    rows = torch.randint(shape.vocabulary, (STEPS * shape.batch, shape.length + 1)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def read_rows(folder: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["input_ids"] for line in (folder / "rows.jsonl").read_text().splitlines()])
