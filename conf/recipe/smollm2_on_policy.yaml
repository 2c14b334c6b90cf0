# @package _global_
# The best of the on-policy settings that docs/results.md compares. It needs only prompts, and fits a laptop.
teacher:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
student:
  prune:
    num_layers: 20
data:
  seq_length: 512
  micro_batch_size: 8
  global_batch_size: 8
on_policy:
  fraction: 1
  max_new_tokens: 128
trainer:
  max_steps: 1000
optim:
  lr: 3e-4
out_dir: runs/smollm2_on_policy
