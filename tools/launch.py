"""usage: adaptive-offline-rl COMMAND [ARGUMENT]...

Runs a script or a tool of the installed project, in any folder. `COMMAND --help` describes each.

    adaptive-offline-rl cure_td3_bc --config configs/hopper_medium.yaml
    adaptive-offline-rl new cure_td3_bc my_method

A config that is not in the current folder is looked for among the shipped ones.
"""

import os
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
CONFIG_FLAGS = "--config", "--config_path"


def main() -> None:
    sys.path.insert(0, str(TOOLS))  # as for a tool that is run by its path
    from support.common import blame, suggest
    from support.shipped import ROOT, find

    scripts = {path.stem: path for path in sorted(ROOT.glob("algorithms/*.py"))}
    tools = {path.stem: path for path in sorted(TOOLS.glob("*.py"))}
    del tools["launch"], tools["notebook"]
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(f"{__doc__}\nScripts: {', '.join(scripts)}\nTools: {', '.join(tools)}")
        return
    if name not in (commands := scripts | tools):
        sys.exit(f"error: unknown command {name}{suggest(name, commands)} (see --help)")

    for i, word in enumerate(arguments if name in scripts else []):
        flag, equals, value = word.partition("=")
        with blame(name):
            if flag in CONFIG_FLAGS and equals:
                arguments[i] = f"{flag}={find('config', value)}"
            elif i and arguments[i - 1] in CONFIG_FLAGS:
                arguments[i] = str(find("config", word))
    # So that signals reach it.
    os.execv(sys.executable, [sys.executable, str(commands[name]), *arguments])


if __name__ == "__main__":
    main()
