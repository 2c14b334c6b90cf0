"""The lines that nemo-run puts into a job's batch script before its `srun`. They run outside any container."""

from packaging.version import Version

from nemo_kd.launching.bundle import END_CHAIN_FILE
from nemo_kd.portable.versions import installed

MOST_REQUEUES = 20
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
    elif [ "$status" = {_SIGUSR1_STATUS} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {MOST_REQUEUES} ]; then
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


def setup_lines(
    *, chain: str, name: str, job_name: str, logs: str, requeues: bool, in_container: bool, over_ssh: bool
) -> str:
    """`chain` is the folder of nemo-run's experiment, and `name` that of this job within it."""
    lines = _CHAIN.format(
        chain=_quoted(chain),
        name=name,
        job_name=job_name,
        logs=_quoted(logs),
        end_chain=END_CHAIN_FILE,
        requeue=_REQUEUE * requeues,
    )
    is_old = (installed("nemo-run") or Version("0")).release < (0, 9)
    lines += _TIME_LIMIT
    return lines + _TOKEN_ON_THE_CLUSTER * (over_ssh and in_container) + _WITHOUT_PYXIS * (is_old and not in_container)


def _quoted(text: str) -> str:
    """Without a container, nemo-run replaces each `/nemo_run` in the script, so that is broken up."""
    return "'" + text.replace("'", "'\\''").replace("/nemo_run", "/''nemo_run") + "'"
