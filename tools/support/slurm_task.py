"""What runs on a Slurm node. It is pickled by value, so it imports nothing from this project."""

import signal
import subprocess
import time
from contextlib import ExitStack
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
            # Slurm signals the script too, which inherits this.
            requeue = signal.signal(WARNING, signal.SIG_IGN)
            cleanup.callback(signal.signal, WARNING, requeue)
            terminated = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
            cleanup.callback(signal.signal, signal.SIGTERM, terminated)
            process = subprocess.Popen(command, stdout=output, stderr=output)
            signal.signal(WARNING, lambda number, _: received.append(number))
            while process.poll() is None and not received:
                time.sleep(0.2)
            process.terminate()
            if status := process.wait():
                time.sleep(1)  # a signal for the whole job may have reached the script first
        if status == 0 or not received:
            log.with_suffix(".exit").write_text(str(status))
        elif WARNING in received:
            assert callable(requeue)
            requeue(WARNING, None)
        else:  # Pre-empted or cancelled. To end now could count as a failure, with no requeue.
            while True:
                time.sleep(60)
