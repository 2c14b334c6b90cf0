"""Time and memory of preparing text, against the bare `tokenizers` batch call on the same cores.

Each measurement runs in a new process, and starts once the tokenizer is loaded.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from nemo_kd.config.data import DataConfig
from nemo_kd.data import count_tokens, load_tokenizer, prepare_data
from nemo_kd.data.tokenizer import tokenizer_folder

DOCUMENT = 4000


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    loaded_mb: float
    peak_mb: float


def documents(megabytes: int) -> Iterator[str]:
    prose = "\n".join(topics.values())
    pieces = [prose[start : start + DOCUMENT] for start in range(0, len(prose) - DOCUMENT, DOCUMENT)]
    return itertools.islice(itertools.cycle(pieces), megabytes * 1_000_000 // DOCUMENT)


def measure(work: Callable[[], object]) -> Cost:
    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    loaded, start, cpu_start = peak_mb(), time.perf_counter(), time.process_time()
    work()
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start, loaded, peak_mb())


def bare(tokenizer_dir: Path, megabytes: int) -> Cost:
    """The library's fastest call, on text that is in memory already. Its results are thrown away."""
    tokenizer, texts = load_tokenizer(tokenizer_dir).backend_tokenizer, list(documents(megabytes))
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    return measure(lambda: [len(tokenizer.encode_batch_fast(batch)) for batch in batches])


def prepare(tokenizer_dir: Path, megabytes: int, suffix: str) -> Cost:
    vocab_size = count_tokens(tokenizer_dir)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"text.{suffix}")
        with path.open("w", encoding="utf-8") as file:
            for text in documents(megabytes):
                file.write(json.dumps({"text": text}) + "\n" if suffix == "jsonl" else text)
        return measure(
            lambda: prepare_data(
                DataConfig(path=str(path)),
                teacher_tokenizer=tokenizer_dir,
                student_tokenizer=None,
                vocab_size=vocab_size,
                cache_dir=Path(folder),
                seed=0,
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=200)
    arguments = parser.parse_args()
    tokenizer_dir, size = tokenizer_folder(arguments.tokenizer), arguments.megabytes

    def run(name: str, job: Callable[..., Cost], *settings: object) -> Cost:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cost = pool.submit(job, tokenizer_dir, *settings).result()
        print(
            f"{name:14} {cost.seconds:6.1f} s, {cost.cpu_seconds:6.1f} s of CPU, "
            f"peak {cost.peak_mb:.0f} MB ({cost.loaded_mb:.0f} MB at the start)",
            flush=True,
        )
        return cost

    # The baseline runs between the two formats, so that a drift in the machine's load shows.
    large = {"txt": run(f"txt {size} MB", prepare, size, "txt")}
    baseline = run(f"bare {size} MB", bare, size)
    large["jsonl"] = run(f"jsonl {size} MB", prepare, size, "jsonl")
    for suffix, cost in large.items():
        small = run(f"{suffix} {size // 10} MB", prepare, size // 10, suffix)
        print(
            f"{suffix}: {cost.seconds / baseline.seconds:.2f}× the bare call's time "
            f"({cost.cpu_seconds / baseline.cpu_seconds:.2f}× its CPU time), "
            f"{cost.peak_mb / small.peak_mb:.2f}× the memory of a tenth of the text"
        )


if __name__ == "__main__":
    main()
