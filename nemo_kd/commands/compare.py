"""Show runs side by side: the settings that differ, and the results. Also writes a page with their curves together."""

import argparse
import json
import logging
from pathlib import Path

from nemo_kd.commands.shell import command
from nemo_kd.errors import UserError
from nemo_kd.files.paths import user_path
from nemo_kd.report.comparing import PAGE, Runs, find_runs, free_page

log = logging.getLogger("nemo_kd")


@command
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="nemo-kd compare", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's out_dir, or a folder of runs, like a sweep's")
    parser.add_argument(
        "--out", type=user_path, metavar="FILE.html", help=f"default: {PAGE}, in a lone folder of runs or else here"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(argv)
    if options.out and options.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {options.out} is to hold a web page. Give a name that ends in .html.")

    given = [user_path(name) for name in options.runs]
    folders = find_runs(given)
    runs = Runs(folders)
    print(json.dumps(runs.as_json()) if options.json else runs.table())
    is_sweep = len(given) == 1 and folders != given
    log.info("\nThe curves are in %s", runs.write_page(options.out or free_page(given[0] if is_sweep else Path())))
