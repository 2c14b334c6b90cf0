"""Ways to train the student of `recipes/payments`, from one cut and at equal steps. Run it again to resume.

Run that recipe's `run.sh` first, in the same folder.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import transformers
from commands import call, metrics
from machine import processor

from nemo_kd import generate, train
from nemo_kd.runs.scores import ScoreFiles

STUDENT = Path(__file__).parents[1] / "recipes/payments/student.yaml"
TEACHER, FOLDER = "runs/payments/teacher", Path("runs/payments/methods")
LABELLED, PROMPTS = "data.path=payments/labelled.jsonl", "data.path=payments/prompts.jsonl"
PLAIN = ("teacher.path=null", "loss.temperature=1", "balancer.alpha=0")
ON_POLICY = ("on_policy.fraction=1", "on_policy.max_new_tokens=32")


def seconds_to_answer() -> float:
    if not (timing := FOLDER / "seconds_to_answer").exists():
        started, options = time.perf_counter(), ("--temperature", 0, "--max-new-tokens", 32)
        call(generate, TEACHER, "--data", "payments/prompts.jsonl", "--out", FOLDER / "answers.jsonl", *options)
        timing.write_text(str(time.perf_counter() - started))
    return float(timing.read_text())


def right_rows(run: Path) -> set[str]:
    scores = ScoreFiles(run).read(metrics(run, "val")[-1]["step"])
    assert scores
    return {each.place for each in scores.examples if each.student.score}


def on_the_teachers_path(model: str, count: int = 64) -> float:
    """The share of a model's sampled tokens that come after a beginning of the teacher's greedy answer."""
    rows = map(json.loads, Path("payments/answers.jsonl").read_text().splitlines()[:count])
    sampler, on_it, total = transformers.pipeline("text-generation", model, return_tensors=True), 0, 0
    transformers.set_seed(0)
    for asked, answered in (row["messages"] for row in rows):
        prompt, path = (sampler.tokenizer.encode(text) for text in (asked["content"] + "\n", answered["content"]))
        (result,) = sampler(asked["content"] + "\n", max_new_tokens=32, do_sample=True, top_k=0, temperature=1.0)
        sampled = result["generated_token_ids"][len(prompt) :]
        on_it, total = on_it + sum(sampled[:at] == path[:at] for at in range(len(sampled))), total + len(sampled)
    return on_it / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="for plain fine-tuning and the recipe")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    def row(name: str, *keys: str, seeds: int = 1, ahead: float = 0) -> None:
        runs = [FOLDER / f"{''.join(filter(str.isalnum, name.title()))}_{seed}" for seed in range(seeds)]
        for seed, run in enumerate(runs):
            length = (f"trainer.max_steps={options.steps}", f"trainer.val_check_interval={options.steps}")
            call(train, "--config-name", STUDENT, *length, *keys, f"seed={seed}", f"out_dir={run}")
        scores = [metrics(run, "val")[-1]["val_score"] for run in runs]
        share = statistics.fmean(scores) / (teacher_score or float("nan"))
        seconds = statistics.fmean(sum(step["step_seconds"] for step in metrics(run, "train")) for run in runs)
        kept = ", ".join(str(len(right_rows(run) & teachers_rows)) for run in runs)
        cells = [", ".join(f"{score:.3f}" for score in scores), f"{share:.0%}", kept, f"{ahead + seconds:.0f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    teacher_score, ahead = metrics(Path(TEACHER), "val")[-1]["val_score"], seconds_to_answer()
    teachers_rows = right_rows(Path(TEACHER))
    print(f"{processor()}\nThe teacher scores {teacher_score:.3f}, and answers the prompts in {ahead:.0f} s.")
    print(f"| Method | Score | Share | Of the teacher's {len(teachers_rows)} | Seconds |\n|---|---|---|---|---|")
    row("On the teacher's answers", seeds=options.seeds, ahead=ahead)
    row("Plain fine-tuning", LABELLED, *PLAIN, seeds=options.seeds)
    row("Distilling on the labelled rows", LABELLED)
    row("On-policy", PROMPTS, *ON_POLICY)
    row("On-policy with a ramp", PROMPTS, *ON_POLICY, f"on_policy.ramp_steps={options.steps // 2}")
    row("On-policy at 3e-4 and temperature 1", PROMPTS, *ON_POLICY, "optim.lr=3e-4", "loss.temperature=1")
    for model in ("runs/payments/pruned", str(FOLDER / "OnPolicy_0/hf")):
        print(f"{on_the_teachers_path(model):.0%} of the tokens that {model} samples are on the teacher's path.")


if __name__ == "__main__":
    main()
