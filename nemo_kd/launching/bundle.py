"""What travels with a job: this package as it is on disk, the config, and the scripts.

`setup_lines` go into the batch script before its `srun`, and run outside any container. `script` runs inside it.
"""

import importlib.machinery
import importlib.util
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from packaging.version import Version

import nemo_kd
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.compose import CONF
from nemo_kd.config.executor import ExecutorConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.files.atomic import write_text
from nemo_kd.files.privacy import OWNER
from nemo_kd.launching.checks import Launch
from nemo_kd.portable.versions import installed
from nemo_kd.processes.placement import END_CHAIN

PREPARE = "prepare"  # the command, and its job
_END_CHAIN_FILE, _PRIVATE = "end_chain", "variables.sh"
_NOT_CODE = shutil.ignore_patterns("__pycache__", ".*")
_MOST_REQUEUES = 20
_SIGUSR1_STATUS = 138

# A job that ends the chain leaves a file, with the status for any successor that was submitted too late to cancel.
_CHAIN = """\
chain={chain}
job=$chain/{name}
log={logs}/{name}_$SLURM_JOB_ID.log
mkdir -p {logs} && ln -sfn "$log" "$job/log-{job_name}_${{SLURM_JOB_ID}}_${{SLURM_RESTART_COUNT:-0}}.out"
has_ended() {{ compgen -G "$chain/*/code/{end_chain}" >/dev/null; }}
last_status() {{ cat "$chain"/*/code/{end_chain} | head -n 1; }}
finish() {{
    status=$?
    if has_ended; then
        if [ "$(last_status)" = 0 ]; then reason="the run is finished"; else reason="its next job would fail too"; fi
        echo "The chain ends here, as $reason." >>"$log"
        squeue --noheader --user "$SLURM_JOB_USER" --states PENDING --format '%i %o' |
            awk -v chain="$chain/" 'index($2, chain) == 1 {{ print $1 }}' | xargs -r scancel{requeue}
    fi
}}
trap finish EXIT
if has_ended; then exit "$(last_status)"; fi"""

# Slurm before 23.02 doesn't set these, and a container has no squeue to ask.
_TIME_LIMIT = """
read -r start end <<<"$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format '%S %e')"
if [[ "$start $end" =~ ^[0-9]+\\ [0-9]+$ ]]; then export SLURM_JOB_START_TIME=$start SLURM_JOB_END_TIME=$end; fi"""

_REQUEUE = f"""
    elif [ "$status" = {_SIGUSR1_STATUS} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {_MOST_REQUEUES} ]; then
        scontrol requeue "$SLURM_JOB_ID"  # its time is nearly up, and it goes on where it stopped"""

_TOKEN_ON_THE_CLUSTER = """
set +x
export HF_TOKEN=${HF_TOKEN:-$(cat "${HF_HOME:-$HOME/.cache/huggingface}/token" 2>/dev/null)}
set -x"""

# Before 0.9, nemo-run gives srun Pyxis's options even with no image.
_WITHOUT_PYXIS = """
srun() {
    local kept=()
    while (($#)); do
        case $1 in --container-*) shift ;; *) kept+=("$1") ;; esac
        shift
    done
    command srun --chdir "$job/code" "${kept[@]}"
}"""


def write_bundle(folder: Path, config: RunConfig, launch: Launch) -> None:
    """Not from a git archive, which would drop uncommitted edits."""
    _copy(Path(nemo_kd.__file__).parent, folder)
    _copy(CONF, folder / "nemo_kd")
    for module in filter(None, map(_users_module, filter(None, [config.loss.target, config.score.users_function]))):
        _copy(module, folder)
    write_text(folder / "config.yaml", to_yaml(config), OWNER)
    write_text(folder / _PRIVATE, "".join(f"{line}\n" for line in _exports(launch.private)), OWNER)
    for command in (PREPARE, "train"):
        (folder / f"{command}.sh").write_text(script(command, launch), encoding="utf-8")


def script(command: str, launch: Launch) -> str:
    """It runs inside the container, so its variables beat the image's."""
    executor, variables = launch.executor, launch.variables
    python = executor.python or ("python" if executor.container_image or executor.ssh_host else sys.executable)
    may_lack_home = "HF_HOME" in variables and not executor.container_image
    lines = [
        'cd "$(dirname "$0")" || exit',
        *_exports(variables),
        f". ./{_PRIVATE} || exit",
        *['[ -d "$HF_HOME" ] || export HF_HOME="$NEMO_KD_CACHE/huggingface"'] * may_lack_home,
        *[f'export {END_CHAIN}="$PWD/{_END_CHAIN_FILE}"'] * (executor.name == "slurm"),
        'export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"',
        f"exec {shlex.quote(python)} -m nemo_kd.{command} --config-name config.yaml",
    ]
    return "\n".join(lines) + "\n"


def setup_lines(slurm: Any, executor: ExecutorConfig, name: str, logs: str) -> str:
    """For the job `name` of a chain. `slurm` is nemo-run's executor for it, which knows the chain's folder."""
    lines = _CHAIN.format(
        chain=_quoted(slurm.tunnel.job_dir),
        name=name,
        job_name=slurm.job_name_prefix + name,
        logs=_quoted(logs),
        end_chain=_END_CHAIN_FILE,
        requeue=_REQUEUE * (name == PREPARE),
    )
    over_ssh, in_container = bool(executor.ssh_host), bool(executor.container_image)
    is_old = (installed("nemo-run") or Version("0")).release < (0, 9)
    lines += _TIME_LIMIT
    return lines + _TOKEN_ON_THE_CLUSTER * (over_ssh and in_container) + _WITHOUT_PYXIS * (is_old and not in_container)


def _quoted(text: str) -> str:
    """Without a container, nemo-run replaces each `/nemo_run` in the script, so that is broken up."""
    return "'" + text.replace("'", "'\\''").replace("/nemo_run", "/''nemo_run") + "'"


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _users_module(target: str) -> Path | None:
    name = re.split("[.:]", target)[0]
    spec = importlib.util.find_spec(name) or importlib.machinery.PathFinder.find_spec(name, [str(Path.cwd())])
    if spec is None or spec.name == "nemo_kd":
        return None
    path = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    return None if {"site-packages", "dist-packages"} & set(path.parts) else path


def _copy(source: Path, folder: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, folder / source.name, ignore=_NOT_CODE, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)
