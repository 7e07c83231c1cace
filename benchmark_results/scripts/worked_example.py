"""Applies the diffs of docs/new_method.md to td3_bc.py, up to ReBRAC.

python benchmark_results/scripts/worked_example.py rebrac.py
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def edited_script(until: str | None = "## Going further") -> str:
    """With the diffs above the heading `until`, or with all of them."""
    page = (ROOT / "docs/new_method.md").read_text(encoding="utf-8")
    page = page[: page.index(until)] if until else page
    script = (ROOT / "algorithms/td3_bc.py").read_text(encoding="utf-8")
    for block in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        for hunk in filter(None, re.split(r"(?m)^@@.*\n", block)):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
            if script.count(old) != 1:
                raise ValueError(f"td3_bc.py does not have these lines exactly once:\n{old}")
            script = script.replace(old, new)
    return script


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="utf-8") as file:
        file.write(edited_script())
