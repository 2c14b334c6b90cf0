"""On-policy steps of TRL's `DistillationTrainer`, for `generation.py`. Prints JSON last.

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
from trl import DistillationConfig, DistillationTrainer


def main(file: Path, new_tokens: int, steps: int) -> None:
    prompts = [json.loads(line)["input_ids"] for line in file.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    rows: list[dict[str, float]] = []

    class Timed(DistillationTrainer, transformers.TrainerCallback):
        def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None]:
            return prompts, None

        def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **more: Any) -> torch.Tensor:
            self.counted = int(inputs["completion_mask"].sum())
            return super().compute_loss(model, inputs, **more)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            measured = {"step_seconds": now() - self.started, "peak_memory_gb": held(peak=True) / 1e9}
            rows.append(measured | {"answer_length": self.counted / len(prompts)})

    on_gpu = torch.cuda.is_available()
    options = {"bf16": on_gpu, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": len(prompts), "max_steps": steps, "learning_rate": 1e-5}
    options |= {"beta": 1, "temperature": 1, "max_completion_length": new_tokens}  # β = 1 is the reverse KL
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer = Timed(
        load(MODEL, dtype=torch.float32),
        load(f"{MODEL}-Instruct", dtype=torch.bfloat16 if on_gpu else torch.float32),
        args=DistillationConfig(str(file.with_name("trl")), **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
    )
    trainer.add_callback(trainer)
    trainer.train()
    print("\n" + json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
