"""Four ways to repair SmolLM2-135M-Instruct after a cut in depth, at equal steps. Run it again to resume."""

import argparse
import json
import time
from pathlib import Path

from commands import MODEL, call, metrics
from machine import processor
from questions import conversations, write_rows

from nemo_kd import evaluate, generate, prune, train

TEACHER, LAYERS = f"{MODEL}-Instruct", 20
STEPS, BATCH, HELD_OUT, NEW_TOKENS = 60, 8, 128, 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    held_out, rows = (everything := conversations())[:HELD_OUT], everything[HELD_OUT:][: STEPS * BATCH]
    val = write_rows(folder / "val.jsonl", [{"messages": turns} for turns in held_out])
    answered = write_rows(folder / "answered.jsonl", [{"messages": turns} for turns in rows])
    prompts = write_rows(folder / "prompts.jsonl", [{"messages": turns[:-1]} for turns in rows])
    written, student, timing = folder / "written.jsonl", folder / "student", folder / "generating_seconds"
    if not student.exists():
        call(prune, TEACHER, student, "--num-layers", LAYERS, "--no-refit", "--data", answered)
    if not timing.exists():
        started = time.perf_counter()
        call(generate, TEACHER, "--data", prompts, "--out", written, "--max-new-tokens", NEW_TOKENS, "--temperature", 1)
        timing.write_text(str(time.perf_counter() - started))
    shared = ["data.seq_length=128", f"data.micro_batch_size={BATCH}", f"on_policy.max_new_tokens={NEW_TOKENS}"]

    def report(name: str, model: object, seconds: float = 0) -> None:
        result = json.loads(
            call(evaluate, model, "--teacher", TEACHER, "--data", val, "--on-policy", "--json", *shared)
        )
        cells = [f"{result['kl']:.3f}", f"{result['rollout_kl']:.3f}", f"{1 - result['truncated_share']:.0%}"]
        print(f"| {name} | {' | '.join(cells)} | {f'{seconds:.0f}' if seconds else ''} |", flush=True)

    def run(name: str, data: Path, *keys: str, seconds: float = 0) -> None:
        out_dir = folder / "".join(filter(str.isalnum, name.title()))
        keys += (f"student.path={student}", f"teacher.path={TEACHER}", f"data.path={data}", "data.val_fraction=0")
        keys += (f"trainer.max_steps={STEPS}", f"data.global_batch_size={BATCH}", "optim.lr=3e-4")
        call(train, *shared, *keys, f"out_dir={out_dir}")
        report(name, out_dir, seconds + sum(row["step_seconds"] for row in metrics(out_dir, "train")))

    print(processor())
    print("| Student | `val_kl` | `rollout_kl` | Answers that end | Seconds |\n" + "|---" * 5 + "|")
    report("The teacher itself", TEACHER)
    report("Cut, and not trained", student)
    run("Ordinary distillation", answered)
    run("On the teacher's answers", written, seconds=float(timing.read_text()))
    run("On-policy", prompts, "on_policy.fraction=1")
    run("Warm-up, then on-policy", answered, "on_policy.fraction=1", f"on_policy.start_step={STEPS // 2 + 1}")
    run(
        "The same with the reverse KL",
        answered,
        "on_policy.fraction=1",
        f"on_policy.start_step={STEPS // 2 + 1}",
        "loss=reverse_kl",
    )


if __name__ == "__main__":
    main()
