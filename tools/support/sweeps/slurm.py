"""Submits a sweep's jobs as Slurm arrays, and follows them.

Beside a job's log lie its Slurm id, in `.job`, and once it has ended its exit status, in `.exit`.
With those and `squeue`, the same command finds its jobs again, and the cluster needs no accounting
database.
"""

import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import submitit

from support.sweeps import slurm_task
from support.sweeps.grid import Job
from support.sweeps.workers import ONE_THREAD, Tally

POLL_SECONDS = 15.0
ARRAY_SIZE = 1000  # Slurm's default limit
MOST_TIMEOUTS = 100  # requeues of one job at its time limit


def parameters(options: list[str], name: str) -> dict[str, Any]:
    """submitit's parameters, from sbatch's long options as `key=value`."""
    given: dict[str, Any] = {"time": "240", "array_parallelism": "256"}
    given["job_name"] = re.sub(r"[^\w.+-]", "_", name)
    for option in options:
        if not option.isprintable():  # a line break would end its line of the Slurm script
            raise ValueError(f"{option!r} has a control character")
        key, equals, value = option.partition("=")
        given[key.replace("-", "_")] = value if equals else True
    own = {key: given.pop(key) for key in ("time", "array_parallelism")}
    # A job is told to save 90 seconds before its limit.
    for key, least, unit in ("time", 3, ", in minutes"), ("array_parallelism", 1, ""):
        if not str(own[key]).isdecimal() or int(own[key]) < least:
            raise ValueError(f"{key} must be a whole number of at least {least}{unit}")
    setup = [f"export {key}={value}" for key, value in ONE_THREAD.items()]
    return {key: int(value) for key, value in own.items()} | {
        "setup": setup,
        "additional_parameters": given | {"requeue": True},
    }


def queue() -> dict[str, str]:
    """The state of each of this user's jobs that has not ended."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise OSError(f"squeue failed: {answer.stderr.strip()}")
    return dict(line.split() for line in answer.stdout.splitlines())


def slurm_id(job: Job) -> str:
    return path.read_text() if (path := job.log.with_suffix(".job")).exists() else ""


def exit_status(job: Job) -> str:
    return path.read_text() if (path := job.log.with_suffix(".exit")).exists() else ""


@contextmanager
def outside_any_allocation() -> Iterator[None]:
    """New jobs would inherit its memory, cores and GPUs. The user's own defaults stay."""
    own = {key: x for key, x in os.environ.items() if key.startswith(("SBATCH_", "SLURM_CONF"))}
    with submitit.helpers.clean_env(extra_names=["CUDA_VISIBLE_DEVICES"]):
        os.environ.update(own)
        yield


def submit(jobs: list[Job], settings: dict[str, Any], tally: Tally) -> None:
    if not str(folder := jobs[0].log.parent.resolve()).isprintable():
        raise ValueError(f"a Slurm script cannot name the folder {str(folder)!r}")
    states = queue()
    new = [job for job in jobs if slurm_id(job) not in states or exit_status(job)]
    if len(new) < len(jobs):
        tally.say(f"Runs already in Slurm's queue: {len(jobs) - len(new)}.")
    cloudpickle.register_pickle_by_value(slurm_task)
    executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(**settings)
    for first in range(0, len(new), ARRAY_SIZE):
        part = new[first : first + ARRAY_SIZE]
        for job in part:
            job.log.with_suffix(".exit").unlink(missing_ok=True)
        commands, logs = [job.command for job in part], [job.log for job in part]
        with outside_any_allocation():
            submitted = executor.map_array(slurm_task.Task(), commands, logs)
        for job, handle in zip(part, submitted, strict=True):
            job.log.with_suffix(".job").write_text(handle.job_id)
        tally.say(
            f"Submitted job {submitted[0].job_id.partition('_')[0]}, an array of {len(part)}."
        )


def follow(jobs: list[Job], tally: Tally) -> None:
    active, absences = {slurm_id(job): job for job in jobs}, Counter[str]()
    try:
        while active:
            time.sleep(POLL_SECONDS)
            try:
                states = queue()
            except OSError as error:  # a busy controller is no reason to give up
                tally.say(f"note: {error}")
                continue
            for name, job in list(active.items()):
                absences[name] += name not in states
                if status := exit_status(job):
                    tally.ended(active.pop(name), "" if status == "0" else f"exit status {status}")
                elif absences[name] > 4:  # a network file system can be slow to show a new file
                    output = jobs[0].log.parent / "slurm" / f"{name}_0_log.err"
                    tally.ended(
                        active.pop(name), f"Slurm ended or cancelled job {name} (see {output})"
                    )
            tally.show(sum(states.get(name) == "RUNNING" for name in active))
    except KeyboardInterrupt:
        tally.signal = signal.SIGINT
        arrays = " ".join(sorted({name.partition("_")[0] for name in active}))
        tally.say(
            "The jobs go on, and the same command follows them again. To stop "
            f"them: scancel {arrays}"
        )
