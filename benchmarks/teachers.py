"""What a served teacher costs in time, and an FP8 teacher in accuracy.

Without a text, steps against a slow server take turns with steps from a recording of its replies. The server makes its
numbers up, as a real one would compute on other devices. With a text, a real model is compared with its FP8 self.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import mean, median
from typing import Any, get_args

from machine import processor

from nemo_kd.config.teachers import Fp8Format
from nemo_kd.runs.reading import read_rows
from nemo_kd.verification.trial import SMALL, write_inputs

STEPS, SEQUENCES = 10, 8
ENTRY = '"{}":{{"logprob":{},"rank":1,"decoded_token":" a word"}}'
SECONDS = multiprocessing.Value("d", 0.0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.reply('{"data": [{"id": "slow"}]}')

    def do_POST(self) -> None:
        ready, body = time.monotonic() + SECONDS.value, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        top = ",".join(ENTRY.format(token, -2.123456789012345 - token / 4) for token in range(body["prompt_logprobs"]))
        positions = (
            ",".join(f"{{{ENTRY.format(each, -12.5)},{top}}}" for each in prompt[1:]) for prompt in body["prompt"]
        )
        choices = ",".join(f'{{"prompt_logprobs":[null,{each}]}}' for each in positions)
        time.sleep(max(ready - time.monotonic(), 0))
        self.reply(f'{{"choices":[{choices}]}}')

    def reply(self, text: str) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def command(name: str, *arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", f"nemo_kd.{name}", *arguments], capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr)


def served_against_recorded(folder: Path, rounds: int) -> None:
    server = Server(("127.0.0.1", 0), Handler)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    keys = [
        *write_inputs(SMALL, folder, STEPS * SEQUENCES // SMALL.batch),
        "teacher.path=null",
        "log.tensorboard=false",
    ]
    keys += [f"teacher.url=http://127.0.0.1:{server.server_port}", f"trainer.max_steps={STEPS}"]
    keys.append(f"data.global_batch_size={SEQUENCES}")
    command("record", *keys, recorded := f"teacher.logits={folder / 'logits'}")

    def per_step(run: Path, *more: str) -> tuple[float, float]:
        """The first step has no step before it to hide its requests behind, and the last has no requests to read."""
        command("train", *keys, *more, f"out_dir={run}")
        steps = list(read_rows(run / "metrics.jsonl")["train"].values())[1:-1]
        return mean(row["step_seconds"] for row in steps), mean(row.get("teacher_wait_seconds", 0) for row in steps)

    ratios = []
    print("| Recorded, s | The server takes, s | Served, s | Of that waiting, s | Ratio |\n" + "|---" * 5 + "|")
    for number in range(rounds):
        alone, _ = per_step(folder / f"recorded_{number}", recorded)
        SECONDS.value = alone / 2
        served, waiting = per_step(folder / f"served_{number}")
        ratios.append(served / alone)
        print(f"| {alone:.3f} | {alone / 2:.3f} | {served:.3f} | {waiting:.3f} | {ratios[-1]:.3f} |", flush=True)
    print(f"The median ratio is {median(ratios):.3f}.")


def cost_of_fp8(model: str, text: str) -> None:
    print("| The teacher | KL from it | Top-1 agreement | Its loss | Unrounded |\n" + "|---" * 5 + "|")
    for form in get_args(Fp8Format):
        keys = [f"teacher.real_quant_cfg={form}", "data.seq_length=512", "data.val_max_tokens=8192"]
        found = json.loads(command("evaluate", model, "--teacher", model, "--json", *keys, "--data", text))
        figures = (found[name] for name in ("kl", "top1_agreement", "teacher_loss", "loss"))
        print(f"| `{form}` |" + " {:.4f} | {:.1%} | {:.3f} | {:.3f} |".format(*figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(processor())
    if options.text:
        cost_of_fp8(options.model, options.text)
    else:
        with tempfile.TemporaryDirectory() as folder:
            served_against_recorded(Path(folder), options.rounds)


if __name__ == "__main__":
    main()
