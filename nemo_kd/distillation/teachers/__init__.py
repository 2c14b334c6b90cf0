"""What a student learns from."""

from nemo_kd.distillation.teachers.base import NoTeacher, Teacher
from nemo_kd.distillation.teachers.live import LiveTeacher, live_teacher
from nemo_kd.distillation.teachers.recorded import RecordedTeacher
from nemo_kd.planning.inputs import Inputs


def make_teacher(inputs: Inputs) -> Teacher:
    return RecordedTeacher(inputs) if inputs.recording else live_teacher(inputs) if inputs.teacher else NoTeacher()
