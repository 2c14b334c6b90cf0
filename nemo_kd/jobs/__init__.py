"""What `train`, `evaluate`, `record` and `generate` do from start to end.

Each has a folder, whose `__init__` runs in the supervising process: it plans, prepares the inputs and starts the ranks.
"""
