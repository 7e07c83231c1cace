"""Opens a run in a notebook or in a program of your own.

    from adaptive_offline_rl.tools.notebook import open_run

    run = open_run("runs/<run>")
    run.settings, run.log, run.act(observations), run.q(observations), run.u(observations)

It runs the folder's copy of its script, which is a program: open only runs that you trust.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))  # as for a tool that is run by its path

from support.opened import OpenRun


def open_run(folder: str | Path, dataset: str | Path | None = None) -> OpenRun:
    """As of its last checkpoint. `dataset` says where its data is, if that is needed and moved."""
    try:
        return OpenRun(Path(folder).expanduser(), dataset=Path(dataset) if dataset else None)
    except SystemExit as refusal:  # which would end a notebook's kernel
        raise ValueError(str(refusal).removeprefix("error: ")) from None
