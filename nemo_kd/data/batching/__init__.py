"""Cutting corpora into samples, holding some out, and putting them in order."""
