"""Makes several runs in one process, since a GPU serves processes only one at a time.

    python tools/sweep.py grid.yaml --dry_run | python benchmark_results/together.py streams

Each line of the input is a script's command. Every run goes through its script's own `train`, with
the random numbers that it would draw alone, and writes its usual folder. After Ctrl-C or a kill, it
resumes from its last timed checkpoint.

streams   Each run has a CUDA stream. Runs that share a dynamics model must find it fitted.
batched   One `torch.vmap` of the update serves all runs. They must be of one model-free script, on
          data of one width, and differ only in the seed and in the script's AS_TENSORS.
"""

import shlex
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))

import torch
from batched import TURN, BatchedUpdate
from support.shipped import import_script

ON_GPU = torch.cuda.is_available()
STREAM_TURN = 20  # calls that a run queues before the next run's turn


class Seat(threading.Thread):
    """A run's thread and its random generators. Only the first seat of the ring is ever awake."""

    def __init__(self, ring: deque["Seat"], script: Any, flags: list[str], own_stream: bool):
        super().__init__(daemon=True)
        self.ring = ring
        self.script = script
        self.flags = flags
        self.bell = threading.Semaphore(0)
        self.done = threading.Event()
        self.failed = False
        self.cpu_random = torch.get_rng_state()
        self.stream = torch.cuda.Stream() if ON_GPU and own_stream else None
        if ON_GPU:
            torch.cuda.init()
            self.gpu_random = torch.cuda.default_generators[0].clone_state()

    def wake(self) -> None:
        self.bell.acquire()
        torch.set_rng_state(self.cpu_random)
        if ON_GPU:
            torch.cuda.default_generators[0].graphsafe_set_state(self.gpu_random)

    def pass_on(self) -> None:
        self.cpu_random = torch.get_rng_state()
        self.ring.rotate(-1)
        self.ring[0].bell.release()
        self.wake()

    def run(self) -> None:
        self.wake()
        torch._dynamo.config.recompile_limit = 64
        if self.stream:
            torch.cuda.set_stream(self.stream)
        try:
            self.script.main(self.flags)
        except (Exception, SystemExit):
            self.failed = True
            print(f"Failed: {shlex.join(self.flags)}\n{traceback.format_exc()}", file=sys.stderr)
        self.ring.popleft()
        if self.ring:
            self.ring[0].bell.release()
        self.done.set()
        self.bell.acquire()  # for ever: torch.export leaves pointers into its first thread's memory


def on_a_stream(base: Any, ring: deque[Seat]) -> type:
    """A script's `Run`, whose fast functions give way to the next run every few calls."""

    class StreamRun(base):
        def accelerate(self, *arguments: Any, **keywords: Any) -> Callable:
            fast = super().accelerate(*arguments, **keywords)
            queued: deque[torch.cuda.Event] = deque()
            calls = 0

            def call(**options: Any) -> Any:
                nonlocal calls
                calls += 1
                if calls % STREAM_TURN == 0:
                    if ON_GPU:
                        queued.append(torch.cuda.current_stream().record_event())
                    ring[0].pass_on()
                    if len(queued) > 2:  # a slow run sits out turns, and holds up no other
                        while not queued[0].query():
                            ring[0].pass_on()
                        queued.popleft()
                return fast(**options)

            return call

    return StreamRun


def in_a_batch(base: Any, ring: deque[Seat]) -> type:
    """A script's `Run`, whose updates are put off to the end of a turn, and made for all runs."""
    batch = BatchedUpdate(ring[0].script)

    class BatchedRun(base):
        def accelerate(self, *arguments: Any) -> Callable:
            member = batch.join(self) if not self.result else None
            asked: list[dict[str, Any]] = []

            def call(**options: Any) -> Any:
                assert member
                asked.append(options)
                if len(asked) < TURN:
                    return {}
                member.ask(asked)
                while member.options:
                    if batch.waiting() == len(ring):
                        batch.make_updates()
                    else:
                        ring[0].pass_on()
                asked.clear()
                return member.metrics

            return call

        def checkpoint_is_due(self) -> bool:
            return self.step % TURN == 0 and super().checkpoint_is_due()

        def finish(self) -> None:
            ring[0].pass_on()  # so that the last evaluations run side by side
            super().finish()

    return BatchedRun


MODES = {"streams": on_a_stream, "batched": in_a_batch}


def run_together(mode: str, commands: list[list[str]], wrap: Callable = lambda run: run) -> int:
    """A command is a script's path and its flags. Returns how many failed."""
    ring: deque[Seat] = deque()
    for path, *flags in commands:
        ring.append(Seat(ring, import_script(Path(path).resolve()), flags, mode == "streams"))
    seats = list(ring)
    scripts = {seat.script for seat in seats}
    if mode == "batched" and len(scripts) > 1:
        sys.exit("error: batched runs must all be of one script")
    for script in scripts:
        script.STOP_SIGNALS = ()  # which only the main thread may handle
        script.Run = wrap(MODES[mode](script.Run, ring))
    for seat in seats:
        seat.start()
    for seat in seats[:1]:
        seat.bell.release()
    for seat in seats:
        seat.done.wait()
    return sum(seat.failed for seat in seats)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in MODES:
        sys.exit(__doc__)
    commands = [shlex.split(line)[1:] for line in sys.stdin if line.strip()]
    if failed := run_together(sys.argv[1], commands):
        sys.exit(f"error: {failed} of {len(commands)} runs failed")
