"""What `train`, `evaluate` and `record` do from start to end, in the process that supervises the ranks."""
