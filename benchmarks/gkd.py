"""On-policy steps of TRL's `GKDTrainer`, for `rollouts.py`. Prints JSON last.

Arguments: a file of tokenized prompts, the most new tokens, and the number of steps.
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from commands import MODEL
from machine import held, now
from trl.experimental.gkd import GKDConfig, GKDTrainer


def main(file: Path, new_tokens: int, steps: int) -> None:
    prompts = [json.loads(line)["input_ids"] for line in file.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    rows: list[dict[str, float]] = []

    def collate(batch: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        padded = tokenizer.pad(batch, return_tensors="pt")
        return {**padded, "prompts": padded.input_ids, "prompt_attention_mask": padded.attention_mask}

    class Timed(GKDTrainer, transformers.TrainerCallback):
        def get_batch_samples(self, *arguments: Any) -> Any:
            """It generates here, before the step begins."""
            self.started = now()
            batches, count = super().get_batch_samples(*arguments)
            self.counted = sum(int((batch["labels"] != -100).sum()) for batch in batches)
            return batches, count

        def on_step_end(self, *_: Any, **__: Any) -> None:
            measured = {"step_seconds": now() - self.started, "peak_memory_gb": held(peak=True) / 1e9}
            rows.append(measured | {"answer_length": self.counted / len(prompts)})

    on_gpu = torch.cuda.is_available()
    options = {"bf16": on_gpu, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": len(prompts), "max_steps": steps, "learning_rate": 1e-5}
    options |= {"lmbda": 1, "beta": 1, "temperature": 1, "max_new_tokens": new_tokens}  # β = 1 is the reverse KL
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer = Timed(
        load(MODEL, dtype=torch.float32),
        load(f"{MODEL}-Instruct", dtype=torch.bfloat16 if on_gpu else torch.float32),
        GKDConfig(str(file.with_name("trl")), **options),
        collate,
        datasets.Dataset.from_dict({"input_ids": prompts}),
        processing_class=tokenizer,
    )
    trainer.add_callback(trainer)
    trainer.train()
    print("\n" + json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
