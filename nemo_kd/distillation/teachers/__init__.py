"""What a student learns from."""

import importlib

from nemo_kd.distillation.teachers.base import NoTeacher, Teacher
from nemo_kd.distillation.teachers.live import LiveTeacher
from nemo_kd.distillation.teachers.several import SeveralTeachers
from nemo_kd.planning.inputs import Inputs


def make_teacher(inputs: Inputs) -> Teacher:
    if inputs.several:
        return SeveralTeachers({name: make_teacher(own) for name, own in inputs.several.items()}, inputs.data)
    modules = list(inputs.config.teacher.chosen.values())
    return importlib.import_module(f"{__name__}.{modules[-1]}").make(inputs) if modules else NoTeacher()
