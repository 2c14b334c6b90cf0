# @package _global_
# For eight 80 GB GPUs.
teacher:
  path: Qwen/Qwen3-8B
student:
  path: Qwen/Qwen3-1.7B
data:
  seq_length: 4096
  global_batch_size: 512
trainer:
  devices: 8
  device_memory_gb: 80
  max_steps: 10000
optim:
  lr: 1e-4
out_dir: runs/qwen3_8b_to_1_7b
