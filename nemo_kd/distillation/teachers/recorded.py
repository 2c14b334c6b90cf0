"""A teacher whose predictions `record` has stored."""

from collections.abc import Sequence

from nemo_kd.data import Prompt, Sample
from nemo_kd.data.recording import Recording
from nemo_kd.distillation.teachers.base import Teacher
from nemo_kd.losses.recorded import Recorded
from nemo_kd.losses.targets import Targets
from nemo_kd.modeling.batch import Batch
from nemo_kd.modeling.payload import States
from nemo_kd.planning.inputs import Inputs


def make(inputs: Inputs) -> Teacher:
    assert inputs.recording
    return RecordedTeacher(inputs.recording)


class RecordedTeacher(Teacher):
    def __init__(self, recording: Recording) -> None:
        self._recording, self.gives_kl = recording, recording.temperature == 1

    def annotate(self, sample: Sample, number: int | None, answered: Sequence[Prompt] = ()) -> Sample:
        return self._recording.attach(sample, number)

    def targets(self, states: States, batch: Batch) -> Targets:
        ids, values = batch.counted_rows("recorded_ids").long(), batch.counted_rows("recorded_values")
        return Targets(recorded=Recorded.unpack(ids, values))
