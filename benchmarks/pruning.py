"""The held-out KL straight after pruning, before any training. Each student is exported, and `transformers` runs it."""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.checkpoints import Model, open_model, write_hf
from nemo_kd.config.data import DataConfig
from nemo_kd.config.prune import PruneConfig, candidate_cuts
from nemo_kd.data import PreparedData, prepare_data
from nemo_kd.files.cache import default_cache_dir
from nemo_kd.pruning import pruned_student
from nemo_kd.pruning.cutting import cut_model
from nemo_kd.pruning.plan import Width, describe_cut

MODEL, LARGER_MODEL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
SHARES = {
    "num_layers": (1, 2),
    "ffn_hidden_size": (2, 3),
    "num_attention_heads": (2, 3),
    "num_query_groups": (2, 3),
    "hidden_size": (7, 9),
}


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
    return cut_model(model, target, layers, width)


def predictions(model: Model, data: PreparedData) -> torch.Tensor:
    """Log-probabilities at the counted held-out tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        write_hf(model, Path(scratch) / "model")
        reference = AutoModelForCausalLM.from_pretrained(Path(scratch) / "model", dtype=torch.float32)
    rows = [reference(torch.tensor(row["tokens"])[None]).logits[0, row["loss_mask"] > 0] for row in data.val]
    return torch.cat(rows).log_softmax(-1)


class Scorer:
    def __init__(self, name: str, text: str) -> None:
        self.model = open_model(name)
        self._data = prepare_data(
            DataConfig(path=text, seq_length=128, val_fraction=0.05, val_max_tokens=2048),
            teacher_tokenizer=self.model.tokenizer_dir,
            student_tokenizer=None,
            vocab_size=self.model.architecture.vocab_size,
            cache_dir=default_cache_dir(),
            seed=0,
        )
        self._teacher = predictions(self.model, self._data)
        print(f"{name}, on {len(self._teacher):,} held-out tokens:\n")

    def kl(self, student: Model) -> str:
        predicted = predictions(student, self._data)
        return f"{F.kl_div(predicted, self._teacher, reduction='batchmean', log_target=True):.2f}"

    def pruned(self, **settings: object) -> Model:
        config = PruneConfig.model_validate({"width_tokens": 4096} | settings)
        with tempfile.TemporaryDirectory() as no_cache:
            cuts = candidate_cuts(config, self.model.architecture)
            student = pruned_student(self.model, cuts, self._data, Path(no_cache)).model
            return replace(student, tensors=dict(student.tensors))


def each_axis(text: str, refit_tokens: int) -> None:
    scorer = Scorer(MODEL, text)
    print("| Cut | Truncated | Chosen by importance | And refitted |\n|---|---|---|---|")
    for axis, (numerator, denominator) in SHARES.items():
        before = getattr(scorer.model.architecture, axis)
        cut = {axis: before * numerator // denominator}
        students = [truncated(scorer.model, PruneConfig(**cut)), scorer.pruned(**cut, refit=False)]
        students.append(scorer.pruned(**cut, refit_tokens=refit_tokens))
        print(f"| `{axis}` {before} → {cut[axis]} | {' | '.join(map(scorer.kl, students))} |", flush=True)


def a_budget(text: str, refit_tokens: int) -> None:
    scorer = Scorer(LARGER_MODEL, text)
    source = scorer.model.architecture
    budget = int(float(f"{parameter_count(source) / 2:.2g}"))
    fitting = (n for n in range(source.num_layers) if parameter_count(replace(source, num_layers=n + 1)) <= budget)
    ways = {
        "The search": {"parameters": budget},
        "Depth alone": {"num_layers": max(fitting) + 1},
        "Width alone": {"parameters": budget, "num_layers": source.num_layers},
    }
    print(f"| Within {budget:,} parameters | Shape | Parameters | KL |\n|---|---|---|---|")
    for name, settings in ways.items():
        student = scorer.pruned(**settings, refit_tokens=refit_tokens)
        shape, size = describe_cut(source, student.architecture), parameter_count(student.architecture)
        print(f"| {name} | {shape} | {size:,} | {scorer.kl(student)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--budget", action="store_true", help="halve a larger model, in place of cutting each axis")
    parser.add_argument("--refit-tokens", type=int, default=8192)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    (a_budget if options.budget else each_axis)(options.text, options.refit_tokens)


if __name__ == "__main__":
    main()
