"""Handing a run to nemo-run: what must hold first, what travels with the job, and the submission."""
