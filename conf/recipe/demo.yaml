# @package _global_
# SmolLM2-135M to half its depth, on Python's own documentation, in minutes on a laptop.
teacher:
  path: HuggingFaceTB/SmolLM2-135M
student:
  prune:
    num_layers: 15
    refit_tokens: 4096  # the default would take longer than the training
data:
  path: pydoc://topics
  seq_length: 128
  micro_batch_size: 2
  global_batch_size: 2
  val_fraction: 0.05
  val_max_tokens: 2048
trainer:
  max_steps: 40
optim:
  lr: 3e-4
out_dir: runs/demo
