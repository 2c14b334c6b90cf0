"""What a student learns from."""

from nemo_kd.distillation.teachers.base import NoTeacher, Targets, Teacher
from nemo_kd.distillation.teachers.foreign import TransformersTeacher
from nemo_kd.distillation.teachers.megatron import MegatronTeacher
from nemo_kd.distillation.teachers.own_tokens import OwnTokensTeacher, Translated
from nemo_kd.distillation.teachers.recorded import RecordedTeacher
