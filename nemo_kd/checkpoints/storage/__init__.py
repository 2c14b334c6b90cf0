"""Tensors in files: found from headers alone, read and written one at a time."""
