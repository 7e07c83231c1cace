"""Time the scripts' real training loops, in turns, on this machine.

    python tools/speed.py td3_bc cql --config configs/hopper_medium.yaml
    python tools/speed.py cure_td3_bc "cure_td3_bc --n_critics 9" --env Pendulum-v1 \\
        --dataset mine.hdf5 --rows 1e6

Scripts come first, each with any flags of its own. Flags that are not listed here go to every
script. All are started, and then take turns, so that whatever else slows the machine slows them
alike. A script's figures come from its run's own log; docs/speed.md explains them.
"""

import csv
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
from support.common import (
    blame,
    new_file,
    new_parser,
    positive,
    refuse_to_replace,
    run_command,
    user_path,
)
from support.runs import read_log
from support.shipped import find
from tqdm import tqdm

ARRAYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # unless set otherwise; a script has `threads`


class Peer:
    """A command that prints a line of JSON when it is ready, and another after each turn."""

    def __init__(self, name: str, command: list[str], folder: Path) -> None:
        self.name, self.command, self.folder = name, command, folder
        self.figures: dict[str, list[float]] = defaultdict(list)
        self.process: Any = None
        folder.mkdir()

    def launch(self, figure: str, *flags: str) -> None:
        caches = dict.fromkeys(
            ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], str(self.folder)
        )
        start = time.perf_counter()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*self.command, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=ONE_THREAD | os.environ | caches,
                text=True,
            )
        self.listen()
        self.figures[figure].append(time.perf_counter() - start)

    def start(self) -> None:
        self.launch("start_seconds")

    def fail(self, said: str = "") -> None:
        words = said or "\n".join(
            (self.folder / "log").read_text(errors="replace").splitlines()[-8:]
        )
        fate = "was killed, perhaps for memory" if self.process.poll() == -9 else "gave no figures"
        raise ValueError(f"{self.name} {fate}. Its last words:\n{words}")

    def listen(self) -> dict[str, float]:
        if not (line := self.process.stdout.readline()).startswith("{"):
            self.fail(line)
        return json.loads(line)

    def take_turn(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)
        for figure, value in self.listen().items():
            self.figures[figure].append(value)

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()


class Script(Peer):
    """A run without end, which is paused between its turns. `words` is its name and own flags."""

    def __init__(self, words: str, shared: list[str], folder: Path) -> None:
        name, *own = shlex.split(words) or [""]
        path = find("script", name)
        flags = ["--max_timesteps=1e9", "--eval_freq=1e9", "--log_freq=20", "--keep_policies=0"]
        if "    model_cache: " in path.read_text():
            flags += ["--model_seed=0", "--model_max_passes=1", "--min_explained=0"]
            flags += [f"--model_cache={folder}"]
        flags += [*shared, *own, f"--checkpoints_path={folder}"]
        super().__init__(words, [sys.executable, str(path), *flags], folder)

    def start(self) -> None:
        """Twice: with nothing compiled, and then with that cache and another seed."""
        for self.seed, figure in enumerate(["cold_start_seconds", "start_seconds"]):
            self.stop()
            self.launch(figure, f"--seed={self.seed}")
        self.process.send_signal(signal.SIGSTOP)

    def log(self) -> list[dict[str, float]]:
        return [x for run in self.folder.glob(f"*-seed{self.seed}-*") for x in read_log(run, False)]

    def listen(self, lines: int = 1) -> dict[str, float]:
        while len(log := self.log()) < lines:
            if self.process.poll() is not None:
                self.fail()
            time.sleep(0.1)
        return log[-1]

    def take_turn(self, seconds: float) -> None:
        first = len(self.log()) + 2  # the two before it may hold the pause, or predate it
        self.process.send_signal(signal.SIGCONT)
        time.sleep(seconds)
        self.listen(first + 1)
        self.process.send_signal(signal.SIGSTOP)
        rates = [line["steps_per_second"] for line in self.log()[first:]]
        self.figures["updates_per_second"].append(statistics.median(rates))


def resize(source: Path, rows: int, output: Path) -> None:
    """The dataset, cut or repeated to `rows` rows."""
    with h5py.File(source, locking=False) as old, h5py.File(output, "w", locking=False) as new:
        for key in old.keys() & ARRAYS:
            column = new.create_dataset(key, (rows, *old[key].shape[1:]), old[key].dtype)
            for start in range(0, rows, len(old[key])):
                column[start : start + len(old[key])] = old[key][: rows - start]


def summarize(contestant: Peer) -> list[list[str]]:
    """A row for each figure: the contestant, the figure, and its median, least and most."""
    rows = []
    for figure, values in contestant.figures.items():
        numbers = statistics.median(values), min(values), max(values)
        texts = [f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in numbers]
        rows.append([contestant.name, figure, *texts])
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add(
        "scripts", nargs="+", help="names or paths, each in quotes with its own flags if it has any"
    )
    add(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="time it too",
    )
    add("--repeats", type=positive, default=5, help="turns for each (default: 5)")
    add("--seconds", type=float, default=5, help="of updates in a turn (default: 5)")
    add("--dataset", type=user_path, help="HDF5 file in D4RL's layout (default: the task's own)")
    add("--rows", type=float, help="cut or repeat --dataset to this many rows")
    add("--workers", type=positive, default=1, help="start-ups at once; each needs idle cores")
    add("--output", type=user_path, help="also write the figures to this CSV file")
    args, flags = parser.parse_known_args(argv)
    if not 0 < args.seconds < float("inf"):
        parser.error("--seconds must be above 0")
    if args.rows is not None and not (args.dataset and args.rows >= 1 and args.rows.is_integer()):
        parser.error("--rows must be a whole number of at least 1, and needs --dataset")
    refuse_to_replace(parser, args.output, unless="name,figure,")

    with blame("the benchmark stopped"), ExitStack() as cleanup:
        output = args.output and cleanup.enter_context(new_file(args.output))
        folder, dataset = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), args.dataset
        if args.rows:
            resize(args.dataset, int(args.rows), dataset := folder / "data.hdf5")
        flags += [f"--dataset={dataset}"] if dataset else []
        contestants: list[Peer] = [
            Script(words, flags, folder / str(i)) for i, words in enumerate(args.scripts)
        ]
        for i, (name, command) in enumerate(args.peer):
            contestants.append(Peer(name, shlex.split(command), folder / f"peer{i}"))

        pool = ThreadPoolExecutor(args.workers)
        for contestant in contestants:
            cleanup.callback(contestant.stop)
        cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        starts = pool.map(lambda contestant: contestant.start(), contestants)
        list(tqdm(starts, "starting", len(contestants), leave=False, disable=None))
        for contestant in tqdm(contestants * args.repeats, "timing", leave=False, disable=None):
            contestant.take_turn(args.seconds)

        rows = [["name", "figure", "median", "min", "max"]]
        for contestant in contestants:
            print(contestant.name)
            rows += (own := summarize(contestant))
            for _, figure, median, low, high in own:
                print(f"  {figure:<22}{median:>9}", f"({low} to {high})" if low != high else "")
        if output:
            with output.open("w") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    run_command(main)
