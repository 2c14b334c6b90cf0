"""What all jobs do before their ranks start, without NeMo: checks, then a `Plan`, then its `Inputs`."""
