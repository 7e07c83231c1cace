"""What the tools' command lines share: their errors, `--env` and `--output`."""

import argparse
import difflib
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import h5py


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Turn an error in the block into a short message about `subject`."""
    try:
        yield
    except Exception as error:
        sys.exit(f"error: {subject}: {error}")


def make_env(name: str, package: str) -> gym.Env:
    if name not in gym.registry:
        sys.path.append(str(Path.cwd()))  # where a user's own module is likeliest to be
        importlib.import_module(package)
    if name not in gym.registry:
        nearest = difflib.get_close_matches(name, gym.registry, n=1)
        raise ValueError("unknown environment" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    env = gym.make(name)
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gym.spaces.Box):
            raise ValueError(f"observations and actions must be Box spaces, not {type(space).__name__}")
    return env


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="the HDF5 file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def check_output(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Path:
    output = args.output.expanduser()
    if output.is_dir():
        parser.error(f"--output must name a file, and {output} is a folder")
    if output.exists() and not args.overwrite:
        parser.error(f"{output} exists; pass --overwrite to replace it")
    return output


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """A file that takes the place of `path` only once the block has filled it."""
    partial = Path(f"{path}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with h5py.File(partial, "w") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
