# @package _global_
# The sizes of Llama-3.1-Minitron-4B-Width, for eight 80 GB GPUs.
teacher:
  path: meta-llama/Llama-3.1-8B
student:
  prune:
    hidden_size: 3072
    ffn_hidden_size: 9216
data:
  seq_length: 8192
  global_batch_size: 512
parallel:
  tp: 2
  sp: true
trainer:
  devices: 8
  device_memory_gb: 80
  max_steps: 10000
optim:
  lr: 1e-4
out_dir: runs/llama31_8b_to_4b_width
