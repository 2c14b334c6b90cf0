"""Holds whole runs of `train` to a float64 reference that shares no code with them."""
