"""What a student learns from."""

from nemo_kd.distillation.teachers.base import LiveTeacher, NoTeacher, Teacher
from nemo_kd.distillation.teachers.own_tokens import OwnTokensTeacher
from nemo_kd.distillation.teachers.recorded import RecordedTeacher
