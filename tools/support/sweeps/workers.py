"""Runs a sweep's jobs on this machine, and keeps the tally of any sweep."""

import fcntl
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import torch
from tqdm import tqdm

from support.sweeps.grid import Job

ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def last_words(job: Job) -> str:
    """The log's last line, past any progress bar: a script's `error:`, or a traceback's end."""
    lines = job.log.read_text(errors="replace").splitlines() if job.log.exists() else []
    said = [line for line in lines if line.strip() and not re.search(r"\d%\|", line)]
    return said[-1][:400] if said else ""


class Tally:
    def __init__(self, total: int, finished: int) -> None:
        self.total, self.finished, self.signal = total, finished, 0
        self.failures: list[tuple[Job, str]] = []
        interval = 0.5 if sys.stderr.isatty() else 60
        self.bar = tqdm(
            total=total, initial=finished, unit="run", miniters=0, mininterval=interval, smoothing=0
        )

    def say(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def ended(self, job: Job, failure: str) -> None:
        if failure:
            self.failures.append((job, failure))
            self.say(f"failed: {job.log}")
        self.finished += not failure
        self.bar.update()

    def show(self, running: int) -> None:
        self.bar.set_postfix_str(f"{running} running, {len(self.failures)} failed", refresh=False)
        self.bar.update(0)

    def summarize(self) -> int:
        """Print the outcome, and give the sweep's exit status."""
        print(f"{self.finished} of {self.total} runs have finished; {len(self.failures)} failed.")
        for job, failure in self.failures:
            print(f"\n{shlex.join(job.command)}\n  {failure}: {last_words(job)}\n  log: {job.log}")
        return 128 + self.signal if self.signal else int(bool(self.failures))


def worker_environments(
    workers: int | None, runs_per_gpu: int, on_cpu: bool
) -> list[dict[str, str]]:
    """The variables of each worker. Workers take the GPUs in turn, and each sees only its own."""
    count = 0 if on_cpu else torch.cuda.device_count()
    if not count:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return [ONE_THREAD] * (workers or cores)
    every = ",".join(map(str, range(count)))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")[:count]
    if workers and workers > count * runs_per_gpu:
        sys.exit(
            f"error: {workers} workers on {count} GPUs need --runs_per_gpu {-(-workers // count)}"
        )
    return [ONE_THREAD | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in (gpus * runs_per_gpu)[:workers]]


def start(job: Job, environment: dict[str, str]) -> subprocess.Popen | None:
    """None while a killed sweep's job lives on, since it holds the lock on its log."""
    with job.log.open("a") as log:
        with suppress(OSError):  # a file system may have no locks
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
        return subprocess.Popen(
            job.command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that Ctrl-C goes through the sweep and spares the compiler
        )


def run(jobs: list[Job], environments: list[dict[str, str]], tally: Tally) -> None:
    waiting, running = list(jobs), dict[int, tuple[Job, subprocess.Popen]]()
    awaited = set()

    def stop(number: int, frame: object) -> None:
        tally.signal = number

    with ExitStack() as cleanup:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                cleanup.callback(signal.signal, number, signal.signal(number, stop))
        try:
            while (waiting or running) and not tally.signal:
                for worker, environment in enumerate(environments):
                    if worker in running and (status := running[worker][1].poll()) is not None:
                        tally.ended(
                            running.pop(worker)[0], f"exit status {status}" if status else ""
                        )
                    if worker not in running and waiting:
                        if process := start(waiting[0], environment):
                            running[worker] = waiting.pop(0), process
                        elif waiting[0].log not in awaited:
                            awaited.add(waiting[0].log)
                            tally.say(f"Waiting for the process that writes {waiting[0].log}")
                tally.show(len(running))
                time.sleep(0.2)
        finally:
            for _, process in running.values():
                process.terminate()
            for _, process in running.values():
                process.wait()
    if tally.signal:
        tally.say("Stopped; every run under way was told to save. The same command goes on.")
