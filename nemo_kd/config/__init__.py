"""The typed schema of a run, and its checks."""
