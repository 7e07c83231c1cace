"""Gives the total rate of several runs on one device, in the turns of `tools/speed.py --peer`.

    python sharing.py processes|streams|batched RUNS SCRIPT [FLAG ...]

Give the script a dataset and no env, so that nothing is evaluated.
"""

import json
import subprocess
import sys
import tempfile
from typing import Any

import torch
from batched import TURN
from peers import Turns
from together import ON_GPU, STREAM_TURN, run_together


def as_processes(runs: int, command: list[str]) -> None:
    one = [sys.executable, __file__, "streams", "1", *command]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children: list[Any] = [subprocess.Popen(one, **pipes) for _ in range(runs)]
    while True:
        answers = [json.loads(child.stdout.readline()) for child in children]
        print(json.dumps({key: sum(x[key] for x in answers) for key in answers[0]}), flush=True)
        seconds = sys.stdin.readline() or sys.exit()
        for child in children:
            print(seconds, end="", file=child.stdin, flush=True)


def in_one_process(mode: str, runs: int, command: list[str]) -> None:
    """A turn ends when a run has queued its updates, or in a batch when all have."""
    turns = Turns(wait=torch.cuda.synchronize if ON_GPU else lambda: None)
    warm: set[int] = set()  # the seeds whose CUDA graphs are recorded

    def timed(base: Any) -> type:
        class TimedRun(base):
            def record(self, step: int, metrics: Any) -> None:
                super().record(step, metrics)
                if step == 4 * TURN:
                    warm.add(self.config.seed)
                if len(warm) < runs:
                    return
                if mode == "streams" and step % STREAM_TURN == 0:
                    turns(STREAM_TURN)
                elif mode == "batched" and step % TURN == 0 and self.config.seed == 0:
                    turns(runs * TURN)

        return TimedRun

    sys.stdout = sys.stderr
    flags = [f"--checkpoints_path={tempfile.mkdtemp()}", "--checkpoint_seconds=inf"]
    run_together(mode, [[*command, *flags, f"--seed={seed}"] for seed in range(runs)], timed)


if __name__ == "__main__":
    mode, runs, *command = sys.argv[1:]
    if mode == "processes":
        as_processes(int(runs), command)
    else:
        in_one_process(mode, int(runs), command)
