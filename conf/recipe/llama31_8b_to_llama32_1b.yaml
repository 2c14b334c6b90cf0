# @package _global_
# For eight 80 GB GPUs.
teacher:
  path: meta-llama/Llama-3.1-8B
student:
  path: meta-llama/Llama-3.2-1B
data:
  seq_length: 8192
  global_batch_size: 512
trainer:
  devices: 8
  device_memory_gb: 80
  max_steps: 10000
optim:
  lr: 1e-4
out_dir: runs/llama31_8b_to_llama32_1b
