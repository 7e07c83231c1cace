"""The processes that tools/speed.py times: how each is started, given a turn and stopped."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from support.shipped import ROOT, find

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # unless set otherwise; a script has `threads`


class Peer:
    """A command that prints a line of JSON when it is ready, and another for each number of seconds
    that it reads."""

    def __init__(self, name: str, command: list[str], folder: Path) -> None:
        self.name, self.command, self.folder = name, command, folder
        self.figures: dict[str, list[float]] = defaultdict(list)
        self.process: subprocess.Popen | None = None
        folder.mkdir()

    def launch(self, figure: str, *flags: str, **variables: str) -> None:
        with (self.folder / "log").open("w") as log:
            start = time.perf_counter()
            pipe = subprocess.PIPE
            environment = ONE_THREAD | os.environ | variables
            command = [*self.command, *flags]
            self.process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
            )
        self.listen()
        self.figures[figure].append(time.perf_counter() - start)

    def start(self) -> None:
        self.launch("start_seconds")

    def listen(self) -> None:
        assert self.process
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line.startswith("{"):
            said = line or "\n".join(
                (self.folder / "log").read_text(errors="replace").splitlines()[-8:]
            )
            raise ValueError(f"{self.name} gave no line of JSON. Its last words:\n{said}")
        for figure, value in json.loads(line).items():
            self.figures[figure].append(value)

    def take_turn(self, seconds: float) -> None:
        assert self.process
        print(seconds, file=self.process.stdin, flush=True)
        self.listen()

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()


class Script(Peer):
    """One of this project's scripts, or a copy of one, under the stopwatch.

    `words` is its name and its own flags.
    """

    def __init__(self, words: str, shared: list[str], folder: Path) -> None:
        name, *own = shlex.split(words) or [""]
        stopwatch = [sys.executable, "-m", "support.stopwatch", str(find("script", name))]
        super().__init__(words, [*stopwatch, *shared, *own, "--max_timesteps=1e9"], folder)

    def start(self) -> None:
        """Twice: with nothing compiled, and then with that cache and another seed."""
        path = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
        caches = dict.fromkeys(
            ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], str(self.folder)
        )
        for seed, figure in enumerate(["cold_start_seconds", "start_seconds"]):
            self.stop()
            self.launch(
                figure,
                f"--seed={seed}",
                f"--checkpoints_path={self.folder}",
                PYTHONPATH=path,
                **caches,
            )
