# @package _global_
# The better on-policy settings of the task in docs/results.md. It needs only prompts, and fits a laptop.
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
loss:
  temperature: 2
optim:
  lr: 1e-4
out_dir: runs/smollm2_on_policy
