"""Ways to make a student of SmolLM2-135M, at equal tokens: 60 steps of 4 × 128. Run it again to resume."""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

from commands import LENGTH, MODEL, call, split_corpus, write_windows

from nemo_kd import evaluate, record, train

STEPS, BATCH, CUT_ONLY = 60, 4, "student.prune.refit=false"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path, help="for the runs")
    options = parser.parse_args()
    folder = options.folder.absolute()
    rows, inside = split_corpus(options.corpus, STEPS * BATCH, folder)
    outside = write_windows("\n".join(topics.values()), 16, folder / "out.jsonl")
    common = [f"data.path={rows}", f"data.seq_length={LENGTH}", "data.val_fraction=0", f"trainer.max_steps={STEPS}"]
    common += [f"data.micro_batch_size={BATCH}", f"data.global_batch_size={BATCH}", "optim.lr=3e-4"]

    def report(name: str, model: object, *teacher: str) -> None:
        cells = []
        for data in (inside, outside):
            keys = ["--data", data, "--seq-length", LENGTH, "--json", *teacher]
            result = json.loads(call(evaluate, model, "data.micro_batch_size=8", *keys))
            cells += [f"{result['loss']:.2f}", f"{result.get('kl', 0):.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def run(name: str, *keys: str) -> Path:
        out_dir = folder / name.replace(" ", "_").replace(",", "")
        call(train, *common, *keys, f"out_dir={out_dir}")
        report(name, out_dir, "--teacher", MODEL)
        return out_dir

    print("| Student | Loss | KL | Loss, other domain | KL, other domain |\n" + "|---" * 5 + "|")
    report("the teacher", MODEL)
    teacher, depth = f"teacher.path={MODEL}", [f"student.path={MODEL}", "student.prune.num_layers=15", CUT_ONLY]
    run("depth, distilled", teacher, *depth)
    run("depth, trained plainly", *depth, "balancer.alpha=0")
    run("depth, both losses", teacher, *depth, "balancer.alpha=0.5")
    run("from scratch, distilled", teacher, "student.architecture.num_layers=15")
    run("width, distilled", teacher, "student.prune.hidden_size=448", "student.prune.ffn_hidden_size=960", CUT_ONLY)
    run("depth, distilled with pairs", teacher, *depth, "pairs=minitron")
    for kind in ("sampled", "top_k"):
        logits = [f"teacher.logits={folder / kind}", f"record.kind={kind}"]
        call(record, *common, teacher, *logits)
        size = sum(file.stat().st_size for file in (folder / kind).glob("shard_*")) / (STEPS * BATCH * LENGTH)
        run(f"depth, {kind} recording of {size:.0f} bytes a token", *depth, *logits)
    tuned = run("the teacher, tuned", f"student.path={MODEL}", "balancer.alpha=0", "optim.lr=1e-4")
    run("depth, distilled from the tuned teacher", f"teacher.path={tuned}", *depth)


if __name__ == "__main__":
    main()
