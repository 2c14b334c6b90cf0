# @package _global_
# For four nodes of eight 80 GB GPUs.
teacher:
  path: meta-llama/Llama-3.1-70B
student:
  path: meta-llama/Llama-3.1-8B
data:
  seq_length: 8192
  global_batch_size: 512
parallel:
  tp: 4
  pp: 2
  sp: true
trainer:
  devices: 8
  device_memory_gb: 80
  num_nodes: 4
  max_steps: 10000
optim:
  lr: 3e-5
out_dir: runs/llama31_70b_to_8b
