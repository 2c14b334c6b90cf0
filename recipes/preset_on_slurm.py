"""A preset as one Slurm job, through nemo-run. Copy this file, edit it, and run it on a login node.

Running it again resumes the run. `nemo-kd launch` does more: it checks the run first, and queues a chain of jobs.
"""

import nemo_run as run

from nemo_kd import recipes

PRESET = recipes.llama31_8b_to_4b_width  # there is one for each file in conf/recipe
KEYS = ["data.path=/scratch/lab/corpus", "loss=jsd"]  # as for `nemo-kd train`
FOLDER = "/scratch/lab"  # all nodes must see it
ACCOUNT = "lab"
PARTITION = "batch"
GPUS_PER_NODE = 8
IMAGE = None  # one that the Dockerfile built; with None, the job uses this shell's `python`

recipe = PRESET(*KEYS)
# Every key stays open to editing.
recipe.config.out_dir = f"{FOLDER}/runs/student"
recipe.config.cache_dir = f"{FOLDER}/cache"

executor = run.SlurmExecutor(
    account=ACCOUNT,
    partition=PARTITION,
    time="04:00:00",
    nodes=recipe.config.trainer.num_nodes or 1,
    ntasks_per_node=recipe.config.trainer.devices or 1,
    gpus_per_node=GPUS_PER_NODE,
    srun_args=["--wait=0"],  # the first task goes on to export after the others have ended
    container_image=IMAGE,
    container_mounts=[f"{FOLDER}:{FOLDER}"] if IMAGE else [],
    packager=run.Packager(),  # the job needs none of this folder's files
    tunnel=run.LocalTunnel(job_dir=f"{FOLDER}/jobs/experiments"),  # or a `run.SSHTunnel`, to submit from elsewhere
)

if __name__ == "__main__":  # nemo-run imports this file again in each task
    with run.Experiment("distil", base_dir=f"{FOLDER}/jobs") as experiment:
        experiment.add(recipe, executor=executor, name="distil")
        experiment.run(detach=True)
