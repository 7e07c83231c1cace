"""Copy a script and a config into your folder, to start a method of your own from.

    python tools/new.py cure_td3_bc my_method --config hopper_medium

That writes my_method.py and hopper_medium.yaml. It replaces no file.
"""

import shlex
import shutil
from pathlib import Path

from support.common import blame, new_parser, user_path
from support.shipped import find


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("script", help="td3_bc, cure_td3_bc, cql, cure_cql, mopo or moba")
    add("name", type=user_path, help="of the copy, with a folder in front if you like")
    add(
        "--config",
        default="hopper_medium",
        help="the config to put beside it (default: %(default)s)",
    )
    args = parser.parse_args(argv)

    with blame("nothing was copied"):
        script, config = find("script", args.script), find("config", args.config)
        new_script = Path(f"{str(args.name).removesuffix('.py')}.py")
        new_config = new_script.with_name(config.name)
        if new_script.exists():
            raise ValueError(f"{new_script} exists")
        new_script.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(script, new_script)
    if new_config.exists():
        print(f"Wrote {new_script}, and kept your {new_config}.")
    else:
        with blame(f"cannot write {new_config}"):
            shutil.copyfile(config, new_config)
        print(f"Wrote {new_script} and {new_config}.")
    print(f"Train with: {shlex.join(['python', str(new_script), '--config', str(new_config)])}")


if __name__ == "__main__":
    main()
