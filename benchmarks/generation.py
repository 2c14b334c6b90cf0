"""Generating with SmolLM2-135M, beside `transformers` and llama.cpp, and against the hardware's limit.

No answer stops early, so all write the same tokens. A time includes the prompts, and is the median of the rounds.
"""

import argparse
import contextlib
import socket
import subprocess
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import torch
import transformers
from commands import MODEL
from generators import BATCH, with_generator
from machine import now, processor
from questions import uneven_prompts

from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.backends import ModelFiles
from nemo_kd.backends.sampling import Generator, Request, Sampling
from nemo_kd.training.speed import matmul_rate


class Case(NamedTuple):
    name: str
    limits: list[int]
    temperature: float


CASES = {
    "greedy": Case("16 answers of 64 tokens, greedy", [64] * 16, 0),
    "sampled": Case("The same, sampled", [64] * 16, 1),
    "varied": Case("64 answers of 8 to 256 tokens, sampled", [8 + 248 * (37 * n % 64) // 63 for n in range(64)], 1),
}


def least_seconds(files: ModelFiles, requests: list[Request]) -> float:
    """Each pass takes as long as its products, or as reading the weights and the cache, whichever is longer."""
    arch, size, weights = files.architecture, files.dtype.itemsize, parameter_count(files.architecture)
    large = torch.ones(2**28, device=torch.cuda.current_device())
    bandwidth = large.nbytes / min(timeit.repeat(lambda: large.sum().item(), number=1, repeat=5))
    rate, cached = matmul_rate(files.dtype, 20), 2 * arch.num_layers * arch.num_query_groups * arch.kv_channels
    seconds = 2 * (weights - arch.vocab_size * arch.hidden_size) * sum(len(each.prompt) - 1 for each in requests) / rate
    for step in range(max(each.limit for each in requests)):
        lengths = [len(each.prompt) + step for each in requests if step < each.limit]
        seconds += max(2 * weights * len(lengths) / rate, size * (weights + cached * sum(lengths)) / bandwidth)
    return seconds


def compare(generator: Generator, files: ModelFiles, case: Case, rounds: int, server: str | None) -> str:
    from nemo_kd.portable.speed import faster_kernels

    prompts = uneven_prompts(len(case.limits))
    requests = [Request(*each, (number,)) for number, each in enumerate(zip(prompts, case.limits, strict=True))]
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=files.dtype).cuda()
    peer.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    padded = {name: each.cuda() for name, each in tokenizer.pad({"input_ids": prompts}, return_tensors="pt").items()}

    def theirs() -> list[list[int]]:
        sampling = {"do_sample": True, "top_k": 0} if case.temperature else {}
        rows = peer.generate(**padded, max_new_tokens=max(case.limits), pad_token_id=0, **sampling).tolist()
        return [row[-max(case.limits) :][:limit] for row, limit in zip(rows, case.limits, strict=True)]

    def ours() -> list[list[int]]:
        with faster_kernels():
            return [answer.tokens for answer in generator.answer(requests, Sampling(case.temperature))]

    def llama_cpp() -> None:
        def ask(request: Request) -> None:
            body = {"prompt": request.prompt, "n_predict": request.limit, "temperature": case.temperature}
            body |= {"samplers": ["temperature"], "ignore_eos": True, "cache_prompt": False}
            assert (
                httpx.post(f"{server}/completion", json=body, timeout=None).json()["tokens_predicted"] == request.limit
            )

        with ThreadPoolExecutor(len(requests)) as threads:
            list(threads.map(ask, requests))

    ours()  # which compiles
    times: dict[Any, list[float]] = {each: [] for each in (theirs, ours, llama_cpp)[: 3 if server else 2]}
    answers = {}
    for generate in [*times] * rounds:
        started, answers[generate] = now(), generate()
        times[generate].append(now() - started)
    slow, fast, *served = map(median, times.values())
    equal = sum(a == b for a, b in zip(answers[theirs], answers[ours], strict=True))
    cells = [case.name, f"{slow:.1f}", "".join(f"{each:.1f}" for each in served), f"{fast:.1f}", f"{slow / fast:.2f}×"]
    cells += [f"{least_seconds(files, requests) / fast:.0%}", "" if case.temperature else f"{equal} of {len(requests)}"]
    return f"| {' | '.join(cells)} |"


@contextlib.contextmanager
def llama_server(gguf: Path, slots: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --parallel {slots} --ctx-size {512 * slots} --cache-ram 0"
    command += f" --threads {torch.get_num_threads()} --threads-http {2 * BATCH} --log-disable --model"
    with subprocess.Popen([*command.split(), gguf]) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--backend", choices=["megatron", "transformers"], default="megatron")
    parser.add_argument("--gguf", type=Path, help="the model in F32, for llama.cpp's llama-server")
    options = parser.parse_args()
    print(processor())
    print("| Work | `transformers` | llama.cpp | Ours | Speed | Of the limit | Equal answers |\n" + "|---" * 7 + "|")
    for case in map(CASES.get, options.cases):
        with llama_server(options.gguf, len(case.limits)) if options.gguf else contextlib.nullcontext() as server:
            keys = {"teacher.backend": options.backend}
            print(with_generator(MODEL, keys, compare, case, options.rounds, server), flush=True)


if __name__ == "__main__":
    import generation  # a rank finds its function by the name of the module

    generation.main()
