"""Cutting a student from a larger model, by importance measured on calibration data."""

from nemo_kd.pruning.student import Pruned, pruned_student
