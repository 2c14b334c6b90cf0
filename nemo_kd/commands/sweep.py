"""What a sweep does before its jobs, and at its end."""

import logging
from collections.abc import Sequence
from typing import Any

from nemo_kd.config.command_line import Invocation
from nemo_kd.config.sweep import remember
from nemo_kd.errors import UserError
from nemo_kd.files.paths import user_path
from nemo_kd.report.comparing import Runs, free_page

log = logging.getLogger(__name__)


def begin(requests: Sequence[Invocation[Any]]) -> None:
    try:
        remember([each.config for each in requests if each.swept is not None and not each.config.dry_run])
    except OSError as error:
        raise UserError(f"The sweep's out_dir can't be written: {error}. Choose another.") from error


def announce(requests: Sequence[Invocation[Any]], number: int) -> None:
    """Jobs count from 1."""
    if swept := requests[number - 1].swept:
        log.info("\nJob %d of %d, in %s: %s", number, len(requests), requests[number - 1].config.out_dir, swept)


def conclude(requests: Sequence[Invocation[Any]]) -> None:
    folders = [user_path(each.config.out_dir) for each in requests if each.swept and not each.config.dry_run]
    if folders:
        runs = Runs(folders)
        print(f"\n{runs.table()}\n\nThe curves are in {runs.write_page(free_page(folders[0].parent))}")
