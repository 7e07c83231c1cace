"""Write a script and a config into your folder, to start a method of your own from.

    python tools/new.py cure_td3_bc my_method --config hopper_medium
    python tools/new.py iql my_iql

That writes my_method.py and hopper_medium.yaml. It replaces no file. `iql` and `rebrac` are made
from td3_bc.py, by the differences in tools/methods/.
"""

import json
import re
import shlex
from pathlib import Path

from support.common import blame, new_file, new_parser, run_command, user_path
from support.shipped import ROOT, find

METHODS = {path.stem: path for path in ROOT.glob("tools/methods/*.diff")}


def edited(script: str, diff: str) -> str:
    """Each hunk begins with @@, and its old lines must stand exactly once in the script."""
    for hunk in filter(None, re.split(r"(?m)^@@.*\n", diff)):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        if script.count(old) != 1:
            raise ValueError(f"td3_bc.py does not have these lines exactly once:\n{old}")
        script = script.replace(old, new)
    return script


def source(original: str, name: str) -> str:
    """The script of `original`, whose results call their algorithm `name`."""
    if original in METHODS:
        script = (ROOT / "algorithms/td3_bc.py").read_text(encoding="utf-8")
        script = edited(script, METHODS[original].read_text(encoding="utf-8"))
        script = script.replace('SECTIONS = ["td3_bc"]', f'SECTIONS = ["{original}"]')
    else:
        script = find("script", original).read_text(encoding="utf-8")
    shipped = {path.stem for path in ROOT.glob("algorithms/*.py")}
    if name in shipped - {Path(original).stem}:
        raise ValueError(f"{name} is the name of another script")
    line = f"ALGORITHM = {json.dumps(name, ensure_ascii=False)}"
    return re.sub(r'(?m)^ALGORITHM = ".*?"', lambda _: line, script, count=1)


def write(path: Path, text: str) -> None:
    with blame(f"cannot write {path}"), new_file(path, overwrite=False) as partial:
        partial.write_text(text, encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("script", help="td3_bc, cure_td3_bc, cql, cure_cql, mopo, moba, iql or rebrac")
    add("name", type=user_path, help="of the copy, with a folder in front if you like")
    add("--config", default="hopper_medium", help="to put beside it (default: %(default)s)")
    args = parser.parse_args(argv)

    with blame("nothing was copied"):
        new_script = Path(f"{str(args.name).removesuffix('.py')}.py")
        script, config = source(args.script, new_script.stem), find("config", args.config)
        new_config, settings = new_script.with_name(config.name), config.read_text(encoding="utf-8")
        if new_script.exists():
            raise ValueError(f"{new_script} exists")
    write(new_script, script)
    if new_config.exists():
        print(f"Wrote {new_script}, and kept your {new_config}.")
    else:
        write(new_config, settings)
        print(f"Wrote {new_script} and {new_config}.")
    print(f"Train with: {shlex.join(['python', str(new_script), '--config', str(new_config)])}")


if __name__ == "__main__":
    run_command(main)
