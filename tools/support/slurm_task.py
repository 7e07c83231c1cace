"""What runs on a Slurm node. It is pickled by value, so it imports nothing from this project."""

import signal
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import submitit

WARNING = signal.SIGUSR2  # which submitit has Slurm send shortly before the time limit


class Task(submitit.helpers.Checkpointable):
    """Runs a command and records its exit status, unless Slurm stops it first.

    Run again, the command resumes.
    """

    def __call__(self, command: list[str], log: Path) -> None:
        received: list[int] = []
        with ExitStack() as cleanup, log.open("a") as output:
            for number in WARNING, signal.SIGTERM:
                before = signal.signal(number, lambda number, _: received.append(number))
                cleanup.callback(signal.signal, number, before)
            # Slurm signals the script too. To ignore it here as well could lose a warning.
            ignore_warning = partial(signal.signal, WARNING, signal.SIG_IGN)
            process = subprocess.Popen(
                command, stdout=output, stderr=output, preexec_fn=ignore_warning
            )
            while process.poll() is None and not received:
                time.sleep(0.2)
            process.terminate()
            if status := process.wait():
                time.sleep(1)  # a signal for the whole job may have reached the script first
        if status == 0 or not received:
            log.with_suffix(".exit").write_text(str(status))
        elif WARNING in received:
            signal.raise_signal(WARNING)  # for submitit's own handler, which requeues the job
        else:  # Pre-empted or cancelled. To end now could count as a failure, with no requeue.
            while True:
                time.sleep(60)
