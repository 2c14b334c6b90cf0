"""Ways to make a student of SmolLM2-135M, at equal training tokens: 60 steps of 4 × 128. Run it again to resume."""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from commands import LENGTH, MODEL, call, part_of, write_windows

from nemo_kd import evaluate, record, train
from nemo_kd.config.prune import PruneConfig

STEPS, BATCH = 60, 4
TOKENS = STEPS * BATCH * LENGTH
LAYERS, CHANNELS = part_of("num_hidden_layers", 1, 2), part_of("hidden_size", 7, 9)
TEACHER, DEPTH, CUT_ONLY = f"teacher.path={MODEL}", f"student.prune.num_layers={LAYERS}", "student.prune.refit=false"
WIDTH = [f"student.prune.hidden_size={CHANNELS}", f"student.prune.ffn_hidden_size={part_of('intermediate_size', 5, 8)}"]


@dataclass(frozen=True)
class Row:
    out_dir: Path
    minutes: float


class Ablation:
    def __init__(self, corpus: Path, unseen: Path, folder: Path) -> None:
        self._folder = folder
        self.keys = [f"data.path={corpus}", f"data.seq_length={LENGTH}", "data.val_fraction=0"]
        self.keys += [f"data.micro_batch_size={BATCH}", f"data.global_batch_size={BATCH}"]
        self.keys += [f"trainer.max_steps={STEPS}", f"cache_dir={folder / 'cache'}"]
        self._held_out = [
            write_windows(unseen.read_text(encoding="utf-8"), 64, folder / "unseen.jsonl"),
            write_windows("\n".join(topics.values()), 32, folder / "python.jsonl"),
        ]

    def scores(self, model: object, *teacher: str) -> str:
        cells = []
        for data in self._held_out:
            flags = ["--data", data, "--seq-length", LENGTH, "--json", *teacher]
            result = json.loads(call(evaluate, model, "data.micro_batch_size=8", *flags))
            cells += [f"{result['loss']:.2f}", f"{result.get('kl', 0):.3f}"]
        return " | ".join(cells)

    def run(self, name: str, *keys: str, taught: int = TOKENS, earlier: float = 0) -> Row:
        """`earlier` is the minutes of work that this run finds done, such as a cut in the cache."""
        out_dir = self._folder / name.replace(" ", "_").replace(",", "")
        result = out_dir.with_name(f"{out_dir.name}.json")
        if not result.exists():
            start = time.perf_counter()
            call(train, *self.keys, *keys, f"out_dir={out_dir}")
            minutes = earlier + (time.perf_counter() - start) / 60
            result.write_text(json.dumps([self.scores(out_dir, "--teacher", MODEL), minutes]))
        scores, minutes = json.loads(result.read_text())
        print(f"| {name} | {scores} | {taught + calibration_tokens(out_dir):,} | {minutes:.1f} |", flush=True)
        return Row(out_dir, minutes)

    def untrained(self, name: str, *keys: str) -> Row:
        return self.run(name, TEACHER, *keys, "optim.lr=0", "trainer.max_steps=1", taught=0)


def calibration_tokens(run: Path) -> int:
    """All that the teacher read or wrote for the cut."""
    if not (run / "pruning.json").exists():
        return 0
    plan, defaults = json.loads((run / "pruning.json").read_text()), PruneConfig()
    chosen_on = defaults.depth_tokens if plan["removals"] else defaults.width_tokens
    return chosen_on + (plan["refit"]["corpus_tokens"] + plan["refit"]["written_tokens"] if plan["refit"] else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("unseen", type=Path, help="other articles of the same kind")
    parser.add_argument("folder", type=Path, help="for the runs")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    ablation = Ablation(options.corpus, options.unseen, folder)

    print("| Student | Loss | KL | Loss, Python | KL, Python | Teacher's tokens | Minutes |\n" + "|---" * 7 + "|")
    print(f"| the teacher | {ablation.scores(MODEL)} | | |")
    untrained = ablation.untrained("depth, untrained", DEPTH)
    refit = untrained.minutes
    ablation.run("depth, distilled", TEACHER, DEPTH, earlier=refit)
    cut = ablation.untrained("depth, cut only, untrained", DEPTH, CUT_ONLY).minutes
    ablation.run("depth, cut only, distilled", TEACHER, DEPTH, CUT_ONLY, "optim.lr=3e-4", earlier=cut)
    ablation.run("from scratch, distilled", TEACHER, f"student.architecture.num_layers={LAYERS}", "optim.lr=3e-4")
    ablation.run("width, distilled", TEACHER, *WIDTH)

    depth = [f"student.path={MODEL}", DEPTH]  # the same cut, from the cache
    ablation.run("depth, trained plainly", *depth, "balancer.alpha=0", taught=0, earlier=refit)
    ablation.run("depth, both losses", TEACHER, *depth, "balancer.alpha=0.5", earlier=refit)
    ablation.run("depth, distilled with pairs", TEACHER, *depth, "pairs=minitron", earlier=refit)
    rows = write_windows(options.corpus.read_text(encoding="utf-8"), STEPS * BATCH, folder / "recorded.jsonl")
    for kind in ("sampled", "top_k"):  # on as many rows as training reads, since a recording covers all its data
        keys, start = [f"data.path={rows}", f"teacher.logits={folder / kind}", f"record.kind={kind}"], time.monotonic()
        call(record, *ablation.keys, TEACHER, *keys)
        earlier = untrained.minutes + (time.monotonic() - start) / 60
        size = sum(file.stat().st_size for file in (folder / kind).glob("shard_*")) / TOKENS
        name = f"depth, {kind} recording of {size:.0f} bytes a token"
        taught = TOKENS + calibration_tokens(untrained.out_dir)
        ablation.run(name, f"student.path={untrained.out_dir}", *keys, taught=taught, earlier=earlier)
    tuned = ablation.run("the teacher, tuned", f"student.path={MODEL}", "balancer.alpha=0")
    teacher = f"teacher.path={tuned.out_dir}"
    ablation.run("depth, from the tuned teacher", teacher, *depth, taught=2 * TOKENS, earlier=refit + tuned.minutes)
    for key in ("optim.lr=2e-4", "optim.schedule=constant"):
        ablation.run(f"depth, {key.replace('=', ' ')}", TEACHER, DEPTH, key, earlier=refit)


if __name__ == "__main__":
    main()
