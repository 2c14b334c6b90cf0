"""SmolLM2-135M distilled into its own quantized copy: the KL that this wins back, and the exports' sizes and losses."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from commands import LENGTH, MODEL, call, metrics, split_corpus
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from nemo_kd import train


@torch.no_grad()
def loss_in_transformers(folder: Path, rows: Path) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([json.loads(line)["input_ids"] for line in rows.read_text().splitlines()])
    losses = [
        cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten()) for batch in ids.split(4)
    ]
    return torch.stack(losses).mean().item()


def describe_exports(run: Path, rows: Path) -> str:
    plain, packed = (load_file(run / name / "model.safetensors") for name in ("hf", "hf_quantized"))
    linear = sum(tensor.nbytes for name, tensor in packed.items() if "_proj." in name)
    in_bf16 = sum(2 * tensor.numel() for name, tensor in plain.items() if name.endswith("_proj.weight"))
    return (
        f"hf_quantized/ has {sum(tensor.nbytes for tensor in packed.values()) / 1e6:.0f} MB, and its linear layers "
        f"{linear / in_bf16:.1%} of their bf16 size. Its loss is {loss_in_transformers(run / 'hf_quantized', rows):.4f}"
        f", and the run reported {metrics(run, 'val')[-1]['val_lm']:.4f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--quantize", nargs="+", default=["int4"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--calibration-sequences", type=int, default=1)
    options = parser.parse_args()
    for name in options.quantize:
        with tempfile.TemporaryDirectory() as scratch:
            rows, held_out = split_corpus(options.corpus, 4 * options.steps, Path(scratch))
            run, started = Path(scratch, "run"), time.perf_counter()
            call(
                train,
                *(f"teacher.path={MODEL}", f"student.path={MODEL}", f"student.quantize={name}", f"out_dir={run}"),
                *(f"data.path={rows}", f"data.val_path={held_out}", f"data.seq_length={LENGTH}"),
                *("data.micro_batch_size=4", "data.global_batch_size=4", "export.dtype=bf16"),
                f"student.calibration_sequences={options.calibration_sequences}",
                *(f"trainer.max_steps={options.steps}", f"optim.lr={options.lr}"),
            )
            minutes = (time.perf_counter() - started) / 60
            before, *_, after = (row["val_kd_logits"] for row in metrics(run, "val"))
            won = f"{1 - after / before:.0%} won back in {minutes:.1f} minutes"
            print(
                f"{name}: held-out KL {before:.3f} to {after:.3f}, {won}. {describe_exports(run, held_out)}", flush=True
            )


if __name__ == "__main__":
    main()
