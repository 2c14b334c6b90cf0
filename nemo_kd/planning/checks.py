"""What can be found wrong with a job before its models are opened. Nothing slow is imported for a slip in a key."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nemo_kd.config.command_line import Invocation
from nemo_kd.config.layout import layout_problems, rank_problems
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import for_teacher
from nemo_kd.errors import Problem, collecting, invalid, refuse
from nemo_kd.files.hub import hub_id
from nemo_kd.files.owned import lies_in
from nemo_kd.files.paths import user_path
from nemo_kd.portable.versions import check_versions
from nemo_kd.processes.placement import Placement, find_placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.team import Team
from nemo_kd.runs.folder import RunFolder


def check_here(
    config: RunConfig, mistakes: Sequence[Problem], team: Team | None, *, trains: bool = False
) -> tuple[Ranks, list[Problem]]:
    """A job's ranks, which will run here or in a launcher's tasks, and the problems for its plan to report."""
    wanted = (config.trainer.devices, config.trainer.num_nodes, config.parallel.fewest_ranks)
    placement, problems = Placement.planned(*wanted), list[Problem]()
    with collecting(problems):
        check_versions()
        if not config.dry_run:  # which may be planning for another machine
            placement = find_placement(*wanted)
    size = placement.world_size
    problems += run_problems(config, size) if trains else rank_problems(config, size)
    refuse_mistakes(config, mistakes, problems)
    from nemo_kd.planning.devices import device_problems, ranks_for

    problems += () if config.dry_run else device_problems(config, placement.devices)
    return ranks_for(config, placement, team), problems


def refuse_mistakes(config: RunConfig, mistakes: Sequence[Problem], problems: Sequence[Problem] = ()) -> None:
    """The command line's are answered before any plan, as opening the models may download them."""
    if mistakes:
        refuse([*mistakes, *problems, *missing_files(config)])


def starts_ranks(requests: Sequence[Invocation[RunConfig]]) -> bool:
    """False where the command line alone shows that the first task has no need of the others."""
    return any(not each.config.dry_run for each in requests) and not any(each.mistakes for each in requests)


def run_problems(config: RunConfig, world_size: int) -> Iterator[Problem]:
    """What `train` needs beyond `prepare`."""
    yield from config.training_problems()
    yield from layout_problems(config, world_size)
    if config.out_dir:
        folder = RunFolder(config.out_dir)
        overlaps = list(_overlaps(config, folder.path, folder.outputs(config)))
        yield from overlaps or folder.problems(config)


def _overlaps(config: RunConfig, out_dir: Path, outputs: list[Path]) -> Iterator[Problem]:
    """An input may lie in `out_dir`, beside what the run writes. A search for data passes over that."""
    for key, name in config.with_absolute_paths().paths():
        if key == "out_dir" or not (path := Path(name)).is_absolute():
            continue
        is_the_folder = key.startswith(("teacher", "student.")) and path.resolve() == out_dir.resolve()
        if is_the_folder or any(lies_in(path, output) for output in outputs):
            yield invalid("out_dir", config.out_dir, f"would be written over {key}={name}. Choose another folder.")


def missing_files(config: RunConfig) -> Iterator[Problem]:
    from nemo_kd.data import source_problems
    from nemo_kd.data.sources import demo_text

    yield from () if config.data.path == demo_text.NAME else source_problems(config.data)
    paths = {for_teacher(name, "teacher.path"): own.teacher.path for name, own in config.by_teacher.items()}
    for key, name in (paths | {"student.path": config.student.path}).items():
        if name and "://" not in name and not hub_id(name) and not user_path(name).exists():
            yield Problem(key, "invalid", f"{key}: {name} doesn't exist. Check the path.")
