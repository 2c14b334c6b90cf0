"""Whether a number of ranks suits the layout and the batch."""

from collections.abc import Iterator

from nemo_kd.config.schema import RunConfig


def rank_problems(config: RunConfig, world_size: int) -> Iterator[str]:
    parallel = config.parallel
    if world_size % parallel.ranks_per_replica:
        yield (
            f"{world_size} rank(s) (trainer.devices × trainer.num_nodes) can't hold parallel.tp={parallel.tp} × "
            f"parallel.pp={parallel.pp} × parallel.cp={parallel.cp}. Use a multiple of {parallel.ranks_per_replica}."
        )
    elif world_size % parallel.fewest_ranks:
        yield f"{world_size} rank(s) can't hold parallel.ep={parallel.ep}. Use a multiple of {parallel.fewest_ranks}."


def layout_problems(config: RunConfig, world_size: int) -> Iterator[str]:
    parallel, data = config.parallel, config.data
    if problems := list(rank_problems(config, world_size)):
        yield from problems
        return
    replicas = world_size // parallel.ranks_per_replica
    at_once = data.micro_batch_size * replicas * (parallel.pp if parallel.interleaved else 1)
    if data.global_batch_size % at_once:
        stages = f" × {parallel.pp} interleaved stages" if parallel.interleaved else ""
        yield (
            f"data.global_batch_size={data.global_batch_size} doesn't divide by data.micro_batch_size="
            f"{data.micro_batch_size} × {replicas} data-parallel rank(s){stages}. Use a multiple of {at_once}."
        )
