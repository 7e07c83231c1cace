"""What runs on a Slurm node. It is pickled by value, so it imports nothing from this project."""

import getpass
import hashlib
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import filelock
import submitit

WARNING = signal.SIGUSR2  # which submitit has Slurm send shortly before the time limit
LEASE_SECONDS = 60  # for which a killed job keeps its run from the next


def compile_cache() -> str:
    """One for each kind of processor, since PyTorch would run one kind's code on another."""
    usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
    kind = hashlib.sha256(repr(features).encode()).hexdigest()[:8]
    return str(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", usual), kind))


class Task(submitit.helpers.Checkpointable):
    """Runs a command and records its exit status, unless Slurm stops it first.

    Run again, the command resumes.
    """

    def __call__(self, command: list[str], log: Path) -> None:
        received: list[int] = []
        with ExitStack() as cleanup, log.open("a") as output:
            # A cluster's file system may have no locks, with which a script guards its own folder.
            cleanup.enter_context(
                filelock.SoftFileLease(f"{log}.lease", lease_duration=LEASE_SECONDS)
            )
            for number in WARNING, signal.SIGTERM:
                before = signal.signal(number, lambda number, _: received.append(number))
                cleanup.callback(signal.signal, number, before)
            # Slurm signals the script too. To ignore it here as well could lose a warning.
            ignore_warning = partial(signal.signal, WARNING, signal.SIG_IGN)
            names = "TORCHINDUCTOR_CACHE_DIR", "APPTAINERENV_TORCHINDUCTOR_CACHE_DIR"
            environment = os.environ | dict.fromkeys(names, compile_cache())
            process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, preexec_fn=ignore_warning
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
