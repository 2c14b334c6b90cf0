"""Held-out loss and KL straight after pruning: measured importance against truncation, on each axis.

    python benchmarks/pruning.py ../shared/data/wikitext-2-valid.txt

Every student is exported, then scored by `transformers`.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from nemo_kd.checkpoints import Model, open_model, write_hf
from nemo_kd.config.data import DataConfig
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import PreparedData, prepare_data
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.pruning import pruned_student
from nemo_kd.pruning.cut import cut_tensors
from nemo_kd.pruning.plan import Width

MODEL = "HuggingFaceTB/SmolLM2-135M"
CUTS = {"num_layers": 15, "ffn_hidden_size": 1024, "num_attention_heads": 6, "num_query_groups": 2, "hidden_size": 448}


def truncated(model: Model, config: PruneConfig) -> Model:
    """The first entries on each axis. Norms are rescaled as in pruning, so only the choice differs."""
    arch, target = model.architecture, config.pruned_architecture(model.architecture)
    layers = range(target.num_layers)
    heads = np.arange(arch.num_attention_heads).reshape(arch.num_query_groups, -1)
    heads = heads[: target.num_query_groups, : target.num_attention_heads // target.num_query_groups]
    width = Width(
        channels=list(range(target.hidden_size)),
        neurons={key: list(range(target.ffn_hidden_size)) for key in layers},
        heads=dict.fromkeys(layers, heads.flatten().tolist()),
    )
    return replace(model, architecture=target, tensors=cut_tensors(arch, model.tensors, layers, width), path=None)


def predictions(model: Model, data: PreparedData) -> torch.Tensor:
    """Log-probabilities at the counted held-out tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        write_hf(model, Path(scratch) / "model")
        reference = AutoModelForCausalLM.from_pretrained(Path(scratch) / "model", dtype=torch.float32)
    rows = [reference(torch.tensor(row["tokens"])[None]).logits[0, row["loss_mask"] > 0] for row in data.val]
    return torch.cat(rows).log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--width-tokens", type=int, default=4096)
    parser.add_argument("--held-out-tokens", type=int, default=2048)
    args = parser.parse_args()

    model = open_model(MODEL)
    data = prepare_data(
        DataConfig(path=args.text, seq_length=128, val_fraction=0.05, val_max_tokens=args.held_out_tokens),
        teacher_tokenizer=model.tokenizer_dir,
        student_tokenizer=None,
        vocab_size=model.architecture.vocab_size,
        cache_dir=default_cache_dir(),
        seed=0,
    )
    labels = torch.cat([torch.tensor(row["labels"][row["loss_mask"] > 0]) for row in data.val])
    teacher = predictions(model, data)

    def score(student: Model) -> str:
        predicted = predictions(student, data)
        kl = F.kl_div(predicted, teacher, reduction="batchmean", log_target=True)
        return f"{F.nll_loss(predicted, labels):.2f} | {kl:.2f}"

    print(f"{MODEL} has a loss of {F.nll_loss(teacher, labels):.2f} on {len(labels):,} held-out tokens.\n")
    print("| Cut | Loss, importance | KL, importance | Loss, truncation | KL, truncation |\n|---|---|---|---|---|")
    for axis, size in CUTS.items():
        config = PruneConfig(**{axis: size}, width_tokens=args.width_tokens, refit=False)
        with tempfile.TemporaryDirectory() as no_cache:
            student = pruned_student(model, [config], data, Path(no_cache)).model
        cut = f"`{axis}` {getattr(model.architecture, axis)} → {size}"
        print(f"| {cut} | {score(student)} | {score(truncated(model, config))} |", flush=True)


if __name__ == "__main__":
    main()
