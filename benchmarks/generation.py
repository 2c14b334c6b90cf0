"""Generating beside `transformers`, an on-policy step beside TRL's, and the memory of long answers.

Needs the `benchmarks` extra. All take the same 16 prompts, and the tables have the median of the rounds.
"""

import argparse
import ctypes
import json
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from commands import MODEL, metrics
from machine import held, now, processor, reset_peak
from questions import conversations, write_rows
from step import watch

from nemo_kd.backends import ModelFiles, frozen_model
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.evaluate import plan_evaluation
from nemo_kd.planning.checks import check_here
from nemo_kd.planning.inputs import files_for_ranks
from nemo_kd.processes.children import Rank

PROMPTS, NEW_TOKENS, STEPS = 16, 64, 3


def write_prompts(file: Path) -> list[list[int]]:
    """Up to two questions with their answers come before the one that is asked, so the lengths are uneven."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), conversations()
    lines = [f"{question['content']}\n{answer['content']}\n\n" for _, question, answer in rows]
    texts = ["".join(lines[3 * n : 3 * n + n % 3]) + rows[3 * n + 2][1]["content"] + "\n" for n in range(PROMPTS)]
    prompts = tokenizer(texts).input_ids
    write_rows(file, [{"input_ids": ids, "labels": [-100] * len(ids)} for ids in prompts])
    return prompts


def on_a_rank(rank: Rank, files: ModelFiles, config: RunConfig, prompts: list[list[int]], rounds: int) -> list[str]:
    """No answer stops early, so both write the same number of tokens."""
    from nemo_kd import portable

    portable.install()
    from nemo_kd.backends.sampling import Request, Sampling
    from nemo_kd.modeling.payload import STUDENT
    from nemo_kd.portable.speed import faster_kernels
    from nemo_kd.training.trainer import load_frozen

    model = frozen_model(files, config, STUDENT)
    load_frozen(rank, config, files, model)
    generator = model.generator(files.architecture.vocab_size, (), PROMPTS)

    def ours(temperature: float, limit: int = NEW_TOKENS) -> list[list[int]]:
        requests = [Request(prompt, limit, (number,)) for number, prompt in enumerate(prompts)]
        with faster_kernels():
            return [answer.tokens for answer in generator.answer(requests, Sampling(temperature))]

    ours(1, 2)
    lines, arch = ["| New tokens | Growth in MB | Of that, the cache |", "|---|---|---|"], files.architecture
    for limit in (32, 320):
        ctypes.CDLL(None).malloc_trim(0)  # else it would reuse what loading has left in the heap
        reset_peak()
        before = held(peak=False)
        ours(1, limit)
        per_token = 2 * arch.num_layers * arch.num_query_groups * arch.kv_channels * files.dtype.itemsize
        cache = PROMPTS * (max(map(len, prompts)) + limit - 1) * per_token
        lines.append(f"| {limit} | {(held(peak=True) - before) / 1e6:.0f} | {cache / 1e6:.0f} |")

    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=files.dtype).cuda()
    peer.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    padded = {name: each.cuda() for name, each in tokenizer.pad({"input_ids": prompts}, return_tensors="pt").items()}

    def theirs(temperature: float) -> list[list[int]]:
        sampling = {"do_sample": True, "top_k": 0} if temperature else {}
        return peer.generate(**padded, max_new_tokens=NEW_TOKENS, pad_token_id=0, **sampling)[:, -NEW_TOKENS:].tolist()

    lines += ["", "| Decoding | `transformers`: seconds | Ours: seconds | Speed | Equal answers |", "|---" * 5 + "|"]
    for name, temperature in (("Greedy", 0), ("Sampled", 1)):
        times, answers = {theirs: [], ours: []}, {}
        for write in [theirs, ours] * rounds:
            started, answers[write] = now(), write(temperature)
            times[write].append(now() - started)
        slow, fast = map(median, times.values())
        equal = "" if temperature else f"{sum(a == b for a, b in zip(*answers.values(), strict=True))} of {PROMPTS}"
        lines.append(f"| {name} | {slow:.2f} | {fast:.2f} | {slow / fast:.2f}× | {equal} |")
    return lines


def step(who: str, keys: list[str], folder: Path) -> dict[str, Any]:
    """The best of the steps after the first."""
    log = folder / "log"
    if who == "TRL":
        arguments = [str(folder / "prompts.jsonl"), str(NEW_TOKENS), str(STEPS)]
        peak = watch([str(Path(__file__).with_name("gkd.py")), *arguments], log)
        rows = json.loads(log.read_text().splitlines()[-1])
    else:
        shutil.rmtree(folder / "run", ignore_errors=True)
        peak = watch(["-m", "nemo_kd.train", *keys, f"out_dir={folder / 'run'}"], log)
        rows = metrics(folder / "run", "train")
    best = min(rows[1:], key=lambda row: row["step_seconds"])
    return best | {"peak_memory_gb": max(peak, rows[-1]["peak_memory_gb"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["generating", "step"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prompts = write_prompts(folder / "prompts.jsonl")
        print(f"{processor()}; prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens\n")
        keys = [f"student.path={MODEL}", f"teacher.path={MODEL}-Instruct", f"data.path={folder / 'prompts.jsonl'}"]
        keys += ["data.seq_length=192", "data.val_fraction=0", f"data.global_batch_size={PROMPTS}", "optim.lr=1e-5"]
        keys += [f"data.micro_batch_size={PROMPTS if torch.cuda.is_available() else 4}", f"trainer.max_steps={STEPS}"]
        keys += ["on_policy.fraction=1", f"on_policy.max_new_tokens={NEW_TOKENS}", "loss=reverse_kl"]
        if options.only != "step":
            (request,) = read_command_line(keys, "train", "", RunConfig)
            ranks, problems = check_here(config := request.config, request.mistakes, None)
            files = files_for_ranks(plan_evaluation(config, problems).student, config)
            print(*ranks.run(on_a_rank, files, config, prompts, options.rounds)[0], "", sep="\n")
        if options.only != "generating":
            rounds = [{who: step(who, keys, folder) for who in ("TRL", "Ours")} for _ in range(options.rounds)]
            print("| Who | Seconds | Tokens in an answer | Peak GB | Speed |\n" + "|---" * 5 + "|")
            for who in rounds[0]:
                names = ("step_seconds", "answer_length", "peak_memory_gb")
                cells = [f"{median(each[who][name] for each in rounds):.1f}" for name in names]
                speed = median(each["TRL"]["step_seconds"] / each[who]["step_seconds"] for each in rounds)
                print(f"| {who} | {' | '.join(cells)} | {speed:.2f}× |")


if __name__ == "__main__":
    import generation  # a rank finds its function by the name of the module

    generation.main()
