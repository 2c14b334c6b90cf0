"""SmolLM2-135M into distilgpt2, beside plain training and TRL's losses, at equal tokens. Run it again to resume.

Needs the `benchmarks` extra. `transformers` scores every student, on held-out text and on Python's documentation.
"""

import argparse
import json
import math
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from commands import LENGTH, MODEL, call, metrics, split_corpus, write_windows
from machine import now, processor
from trl.experimental.gold import GOLDConfig
from trl.experimental.gold.gold_trainer import ULDLoss

from nemo_kd import evaluate, train
from nemo_kd.config.training import OptimConfig

STUDENT, STEPS, BATCH, OPTIM = "distilbert/distilgpt2", 40, 4, OptimConfig(lr=1e-4)


def load(name: object) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # without dropout


def windows(file: Path) -> torch.Tensor:
    return torch.tensor([json.loads(line)["input_ids"] for line in file.read_text().splitlines()])


@torch.no_grad()
def bits_per_byte(model: Any, ids: torch.Tensor) -> float:
    tokens = transformers.AutoTokenizer.from_pretrained(STUDENT).convert_ids_to_tokens(ids[:, 1:].flatten().tolist())
    nats = sum(model(batch, labels=batch).loss.item() * batch[:, 1:].numel() for batch in ids.split(BATCH))
    return nats / math.log(2) / sum(map(len, tokens))  # a byte-level token has a character for each byte


def byte_offsets(tokenizer: Any, ids: torch.Tensor) -> torch.Tensor:
    """Where each token begins and ends, by which TRL aligns the two sequences. [rows, positions, 2]"""
    sizes = torch.tensor([list(map(len, tokenizer.convert_ids_to_tokens(row))) for row in ids.tolist()])
    return torch.stack([sizes.cumsum(1) - sizes, sizes.cumsum(1)], -1)


def with_trl(rows: Path, out: Path, **settings: Any) -> None:
    """TRL's loss, as its `GOLDTrainer` calls it, under the optimizer and the schedule of `train`."""
    student, teacher = load(STUDENT), load(MODEL)
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>") for name in (STUDENT, MODEL)
    )
    defaults = {name: field.default for name, field in GOLDConfig.__dataclass_fields__.items()}
    loss = ULDLoss(SimpleNamespace(**defaults | settings), ours, theirs)
    groups = [
        {
            "params": [each for each in student.parameters() if (each.ndim > 1) == decays],
            "weight_decay": OPTIM.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer, started = torch.optim.AdamW(groups, betas=(OPTIM.beta1, OPTIM.beta2), eps=OPTIM.eps), now()
    for step, ids in enumerate(windows(rows).split(BATCH), 1):
        own = theirs(ours.batch_decode(ids, clean_up_tokenization_spaces=False), padding=True, return_tensors="pt")
        with torch.no_grad():
            predicted = teacher(**own).logits
        labels = own.input_ids.where(own.attention_mask > 0, -100)
        offsets = byte_offsets(ours, ids), byte_offsets(theirs, own.input_ids)
        loss(student(ids).logits, predicted, ids, labels, ids, own.input_ids, *offsets).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), OPTIM.clip_grad)
        for group in optimizer.param_groups:
            group["lr"] = OPTIM.rate(step, STEPS)
        optimizer.step()
        optimizer.zero_grad()
    seconds = now() - started
    student.save_pretrained(out)
    (out / "seconds").write_text(str(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path, help="for the runs")
    options = parser.parse_args()
    folder = options.folder.absolute()
    rows, inside = split_corpus(options.corpus, STEPS * BATCH, folder, STUDENT)
    held_out = [inside, write_windows("\n".join(topics.values()), 32, folder / "out.jsonl", STUDENT)]
    keys = [f"student.path={STUDENT}", f"data.path={rows}", f"data.seq_length={LENGTH}", "data.val_fraction=0"]
    keys += [f"data.micro_batch_size={BATCH}", f"data.global_batch_size={BATCH}", f"trainer.max_steps={STEPS}"]
    across = [f"teacher.path={MODEL}", "teacher.cross_tokenizer=true"]

    def report(name: str, path: object, seconds: float = 0) -> None:
        model = load(path)
        cells = [f"{bits_per_byte(model, windows(data)):.3f}" for data in held_out]
        print(f"| {name} | {' | '.join(cells)} | {f'{seconds:.0f}' if seconds else ''} |", flush=True)

    def run(name: str, out_dir: Path, *more: str) -> None:
        call(train, *keys, *more, f"optim.lr={OPTIM.lr}", f"out_dir={out_dir}")
        report(name, out_dir / "hf", sum(row["step_seconds"] for row in metrics(out_dir, "train")))

    def run_trl(name: str, out: Path, **settings: Any) -> None:
        if not (out / "seconds").exists():
            with_trl(rows, out, **settings)
        report(name, out, float((out / "seconds").read_text()))

    print(processor())
    print("| Model | In the domain | Out of it | Seconds |\n" + "|---" * 4 + "|")
    report("distilgpt2, untrained", STUDENT)
    run("Ours", folder / "ours", *across)
    run("Plain training", folder / "plain", "balancer.alpha=0")
    run_trl("TRL's hybrid loss, with the forward KL", folder / "hybrid", uld_use_hybrid_loss=True, beta=0.0)
    run_trl("TRL's default, ULD", folder / "uld")
    asked = [STUDENT, "--teacher", MODEL, across[1], f"data.micro_batch_size={BATCH}", "--seq-length", LENGTH, "--json"]
    results = [json.loads(call(evaluate, *asked, "--data", data)) for data in held_out]
    for name, key in (("The teacher", "teacher_bits_per_byte"), ("The share of positions that align", "aligned_share")):
        print(f"| {name} | {' | '.join(format(each[key], '.3f') for each in results)} | |")


if __name__ == "__main__":
    main()
