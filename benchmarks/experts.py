"""The KL from a mixture of experts once half of them are gone, by how they were chosen. Nothing is trained."""

import argparse
import logging
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from nemo_kd.backends import open_any, write_any
from nemo_kd.checkpoints import Model
from nemo_kd.config.data import DataConfig
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import PreparedData, load_tokenizer, prepare_data
from nemo_kd.data.sources import demo_text
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.pruning import pruned_student
from nemo_kd.pruning.calibration import batched, calibration_documents
from nemo_kd.pruning.cutting import cut_model
from nemo_kd.pruning.plan import Width

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH = 128


def loaded(model: Model) -> torch.nn.Module:
    """As a user would have it: exported, and opened by `transformers`."""
    with tempfile.TemporaryDirectory() as folder:
        write_any(model, Path(folder), "hf")
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def scored_rows(source: Model, file: str, count: int) -> torch.Tensor:
    """Spread evenly over the text."""
    ids = load_tokenizer(source.tokenizer_dir).encode(Path(file).read_text(encoding="utf-8")[:400_000])
    rows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    return rows[:: len(rows) // count][:count]


def most_used(module: torch.nn.Module, data: PreparedData, tokens: int, count: int) -> dict[int, list[int]]:
    """On the tokens that REAP measures."""
    picks: dict[torch.nn.Module, list[torch.Tensor]] = {
        part: [] for name, part in module.named_modules() if name.endswith(".experts")
    }
    for batch in batched(calibration_documents(data.train, tokens)):
        real = batch.real.flatten()
        hooks = [
            part.register_forward_pre_hook(lambda at, given, real=real: picks[at].append(given[1][real]))
            for part in picks
        ]
        module(batch.tokens, logits_to_keep=1)
        for hook in hooks:
            hook.remove()
    counts = (torch.cat(each).flatten().bincount() for each in picks.values())
    return {layer: sorted(each.topk(count).indices.tolist()) for layer, each in enumerate(counts)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("other", help="the text to score on, beside Python's documentation")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=16, help="of each text, to score on")
    parser.add_argument("--width-tokens", type=int, default=8192)
    parser.add_argument("--refit-tokens", type=int, default=16384)
    options, cache = parser.parse_args(), default_cache_dir()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    arch = (source := open_any(options.model)).architecture
    tokenizers = {"teacher_tokenizer": source.tokenizer_dir, "student_tokenizer": None}
    text = DataConfig(path=options.calibration, seq_length=LENGTH, val_fraction=0)
    data = prepare_data(text, **tokenizers, vocab_size=arch.vocab_size, cache_dir=cache, seed=0)
    python = demo_text.with_demo_text(DataConfig(path=demo_text.NAME), cache).path
    texts, whole = [scored_rows(source, str(file), options.rows) for file in (options.other, python)], loaded(source)
    wanted = [whole(rows).logits.flatten(0, 1).log_softmax(-1) for rows in texts]
    half, layers = arch.num_experts // 2, range(arch.num_layers)
    choices = {"The most used": most_used(whole, data, options.width_tokens, half)}
    del whole

    def show(name: str, student: Model) -> None:
        module = loaded(student)
        predicted = (module(rows).logits.flatten(0, 1).log_softmax(-1) for rows in texts)
        kls = (F.kl_div(*pair, reduction="batchmean", log_target=True) for pair in zip(predicted, wanted, strict=True))
        print(f"| {name} | {' | '.join(f'{kl:.2f}' for kl in kls)} |", flush=True)

    print(f"| {half} of {arch.num_experts} experts | KL | KL, Python |\n|---|---|---|")
    for seed in range(3):
        draw = random.Random(seed)
        choices[f"At random, seed {seed}"] = {at: sorted(draw.sample(range(arch.num_experts), half)) for at in layers}
    for name, experts in choices.items():
        show(name, cut_model(source, arch.resized(layers, num_experts=half), layers, Width(experts=experts)))
    for name, keys in {"REAP": {"refit": False}, "REAP, refitted": {"refit_tokens": options.refit_tokens}}.items():
        cut = PruneConfig(num_experts=half, width_tokens=options.width_tokens, **keys)
        show(name, pruned_student(source, [cut], data, cache).model)


if __name__ == "__main__":
    main()
