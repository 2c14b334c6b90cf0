# @package _global_
# Fits one GPU, or a laptop.
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
student:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  seq_length: 1024
  micro_batch_size: 2
  global_batch_size: 32
trainer:
  max_steps: 1000
optim:
  lr: 1e-4
out_dir: runs/smollm2_360m_to_135m
