"""Turn a Minari dataset, a NeoRL file, or an .npz or HDF5 file of transitions into D4RL's layout.

    python tools/convert.py mujoco/hopper/medium-v0 --output data/hopper.hdf5
    python tools/convert.py Hopper-v3-low-1000-train-noise.npz --env neorl-hopper-low-v3 \\
        --output data/low.hdf5
    python tools/convert.py mine.npz --output data/mine.hdf5

A Minari dataset is its folder, or the id of one that is already downloaded. It needs the `minari`
package.
"""

import importlib
import shlex
from pathlib import Path

import h5py
import numpy as np
from support.common import add_output_options, blame, check_output, make_env, new_hdf5, new_parser

from offline_tasks import formats

# The arrays, what they were, and the environment that they belong to.
Found = tuple[formats.Arrays, str, str]


def read_minari(source: str) -> Found:
    folder = Path(source).expanduser()
    folder = folder / "data" if (folder / "data").is_dir() else folder
    with blame(
        f"{source} is no .npz file, and reading it as a Minari dataset needs pip install "
        "'minari[hdf5]' pillow"
    ):
        minari = importlib.import_module("minari")
    if (folder / "metadata.json").exists():
        dataset = minari.MinariDataset(folder)
    elif source in minari.list_local_datasets():
        dataset = minari.load_dataset(source)
    else:
        raise ValueError(
            "it is no .npz file, Minari folder or local Minari id; `minari "
            f"download {source}` gets one"
        )
    env = dataset.env_spec.id if dataset.env_spec else ""
    return formats.from_minari(dataset), f"Minari dataset {dataset.id}", env


def read_file(path: Path, env: str, env_package: str) -> Found:
    source = formats.read_hdf5(path) if h5py.is_hdf5(path) else formats.read_npz(path)
    if {"next_obs", "index"} <= set(source):
        task = make_env(env, env_package).unwrapped if env else None
        if (bounds := getattr(task, "healthy_bounds", None)) is None:
            raise ValueError(
                "to tell falls from time limits, a NeoRL file needs its task: --env "
                "neorl-hopper-low-v3"
            )
        return formats.from_neorl(source, bounds), f"NeoRL file {path.name}", env
    names, arrays = formats.source_names(source), formats.from_transitions(source)
    print(
        "Reading "
        + ", ".join(key if key == name else f"{name} as {key}" for key, name in names.items())
    )
    used = {*names.values(), *(() if "timeouts" in names else formats.EPISODE_IDS)}
    if unused := [name for name in formats.all_names(path) if name not in used]:
        print(f"Not used: {', '.join(unused)}")
    if names["terminals"].startswith("done") and "timeouts" not in names:
        print(
            f"note: every {names['terminals']} is taken as a true ending; add `timeouts` if "
            "some are time limits"
        )
    return arrays, f"transitions in {path.name}", env


def summary(arrays: formats.Arrays) -> str:
    actions, rewards = arrays["actions"], arrays["rewards"]
    timeouts = (
        f"{arrays['timeouts'].sum():,} timeouts" if "timeouts" in arrays else "no timeouts recorded"
    )
    lines = [
        f"{len(rewards):,} rows, {arrays['terminals'].sum():,} terminals, {timeouts}",
        f"observations of size {arrays['observations'].shape[1]}, "
        + ("with next states" if "next_observations" in arrays else "without next states"),
        f"actions of size {actions.shape[1]}, from {actions.min():.3g} to {actions.max():.3g}",
        f"rewards from {rewards.min():.3g} to {rewards.max():.3g}",
    ]
    if "timeouts" in arrays and len(
        ends := np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    ):
        lines.append(
            f"{len(ends):,} episodes, mean return "
            f"{rewards[: ends[-1] + 1].sum(dtype=float) / len(ends):.1f}"
        )
    return "".join(f"\n  {line}" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("source", help="an .npz or HDF5 file, or a Minari dataset's folder or id")
    parser.add_argument(
        "--env", default="", help="a NeoRL file's task, whose bounds tell which endings are falls"
    )
    parser.add_argument(
        "--env_package", default="offline_tasks", help="module to import when env is not registered"
    )
    add_output_options(parser)
    args = parser.parse_args(argv)
    output, path = check_output(parser, args), Path(args.source).expanduser()
    if output.resolve().is_relative_to(path.resolve()):
        parser.error("--output must lie outside the source")

    with blame(f"cannot convert {args.source}"):
        is_file = path.is_file() or path.suffix == ".npz"
        arrays, origin, env = (
            read_file(path, args.env, args.env_package) if is_file else read_minari(args.source)
        )
    print(f"Found {origin}:{summary(arrays)}")
    with blame(f"cannot write {output}"), new_hdf5(output) as file:
        file.update(arrays | {"metadata/origin": f"converted from {origin}"})
    print(
        f"Wrote {output}. Train with: "
        f"{shlex.join(['--dataset', str(output), *(['--env', env] if env else [])])}"
    )


if __name__ == "__main__":
    main()
