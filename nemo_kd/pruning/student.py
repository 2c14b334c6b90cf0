"""From a model and calibration data to a smaller model. A rank measures it, in its backend's own modules."""

from collections.abc import Callable, Iterator, Mapping, Reversible, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_kd import portable
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import with_weights
from nemo_kd.checkpoints.storage.safetensors_file import read_safetensors, write_safetensors
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import PreparedData, Sample
from nemo_kd.errors import UserError
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.planning.devices import PRELOAD
from nemo_kd.portable.speed import faster_kernels
from nemo_kd.portable.startup import import_megatron
from nemo_kd.processes.children import Rank
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.pruning import progress
from nemo_kd.pruning.generating import AnsweredPrompts
from nemo_kd.pruning.plan import VERSION, PruningPlan
from nemo_kd.pruning.refit import Weights
from nemo_kd.pruning.search import cut_by, measure
from nemo_kd.pruning.stack import Stack


@dataclass(frozen=True)
class Pruned:
    model: Model
    kept: dict[str, Any]  # a `PruningPlan` as JSON values


def pruned_student(
    model: Model, cuts: Sequence[PruneConfig], data: PreparedData, cache_dir: Path, on_gpu: bool = False
) -> Pruned:
    """The best of `cuts`, by the training data. It is cached, so that every rank and restart gets the same student."""
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Only causal language models can be pruned.")

    def build(folder: Path) -> None:
        with progress.shown() as hear:
            alone = Ranks(Placement.alone(1), None, on_gpu, preload=PRELOAD)
            (error,) = alone.run(_measure_into, folder, model, cuts, data, on_message=hear)
        if error:
            raise error

    order = [data.train.sample_id(position) for position in range(64)]  # the fingerprint leaves out the seed
    key = digest(VERSION, model.identity.fingerprint, [cut.model_dump() for cut in cuts], data.fingerprint, order)
    folder = cached_folder(cache_dir / "pruning" / key, build)
    files = (read_safetensors(Span.of(file)) for file in folder.glob("*.safetensors"))
    fitted = {name: stored.load for file in files for name, stored in file.items()}
    return apply_plan(model, PruningPlan.model_validate_json((folder / "plan.json").read_bytes()), fitted)


def apply_plan(model: Model, plan: PruningPlan, fitted: Mapping[str, Callable[[], Tensor]]) -> Pruned:
    student = cut_by(model, plan)
    if plan.refit:
        student = replace(with_weights(student, fitted), identity=student.identity.derived(plan.refit.checksum))
    return Pruned(student, plan.model_dump(mode="json"))


@contextmanager
def measuring(rank: Rank) -> Iterator[None]:
    """Sets a rank up to run a model by itself."""
    import_megatron("nemo.collections.llm")
    portable.install()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, store=rank.store(), rank=0, world_size=1)
    import_megatron("megatron.core.parallel_state").initialize_model_parallel()
    progress.report = rank.report
    with torch.no_grad(), faster_kernels():
        yield


def _measure_into(
    rank: Rank, folder: Path, model: Model, cuts: Sequence[PruneConfig], data: PreparedData
) -> OSError | None:
    """An error of the disk goes back as it is, for the cache to explain."""

    def keep(weights: Weights) -> None:
        write_safetensors(folder / f"{next(iter(weights))}.safetensors", weights)

    with measuring(rank):
        source = Stack(model)
        samples: Reversible[Sample] = data.train if data.has_answers else AnsweredPrompts(source, data)
        try:
            (folder / "plan.json").write_text(measure(source, cuts, samples, keep).model_dump_json())
        except OSError as error:
            return error
    return None
