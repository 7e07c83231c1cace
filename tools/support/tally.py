"""A sweep's progress bar, and its closing list of failures."""

import re
import shlex
import sys

from tqdm import tqdm

from support.grid import Job


def last_words(job: Job) -> str:
    """The log's last line, past any progress bar: a script's `error:`, or a traceback's end."""
    lines = job.log.read_text(errors="replace").splitlines() if job.log.exists() else []
    return next(
        (line for line in reversed(lines) if line.strip() and not re.search(r"\d%\|", line)), ""
    )[:400]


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
