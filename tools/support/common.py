"""What the tools' command lines share: their parser, their errors, `--env` and `--output`."""

import argparse
import difflib
import importlib
import io
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import h5py
import yaml


def new_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        description=description, formatter_class=formatter, allow_abbrev=False
    )


def run_command(main: Callable[[], int | None]) -> None:
    """Ctrl-C ends it without a traceback, and so does a reader that leaves, as `head` does."""
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # users' names
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(word, list(known), 1))


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """That very name, or else those like it. Case and spaces do not count, and * is any text."""

    def plain(text: str) -> str:
        return "_".join(text.casefold().split())

    form = ".*".join(map(re.escape, plain(pattern).split("*")))
    alike = [name for name in names if name and re.fullmatch(form, plain(name))]
    return [pattern] if pattern in alike else alike


def inert(value: object) -> object:
    """For a CSV file, in which a spreadsheet would run some texts as formulas."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula else value


@contextmanager
def blame(subject: str, extra: str = "") -> Iterator[None]:
    """Turn an error in the block into a short message about `subject`.

    `extra` installs what the block imports.
    """
    try:
        yield
    except Exception as error:
        if extra and isinstance(error, ImportError):
            sys.exit(f"error: {subject}: {error}; install this project with its [{extra}] extra")
        sys.exit(f"error: {subject}: {error}")


def make_env(name: str, package: str, **options: Any) -> gym.Env:
    """`name` may be `module:Name-v0`."""
    if name not in gym.registry:
        sys.path.append(str(Path.cwd()))  # where a user's own module is likeliest to be
        module, _, name = name.rpartition(":")
        importlib.import_module(module or package)
    if name not in gym.registry:
        raise ValueError(f"unknown environment{suggest(name, gym.registry)}")
    env = gym.make(name, **options)
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gym.spaces.Box):
            raise ValueError(
                f"observations and actions must be Box spaces, not {type(space).__name__}"
            )
    return env


class NumberLoader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as the scripts do."""


NumberLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "+-0123456789"
)


def add_env_options(parser: argparse.ArgumentParser, package: str | None) -> None:
    def mapping(text: str) -> dict[str, Any]:
        try:
            return dict(**yaml.load(text, NumberLoader))
        except (TypeError, yaml.YAMLError):
            raise argparse.ArgumentTypeError("must read '{name: value, ...}'") from None

    parser.add_argument("--env_package", default=package, help="module that registers the env")
    parser.add_argument("--env_kwargs", type=mapping, help="arguments of gym.make: '{g: 2.0}'")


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


def refuse_to_replace(parser: argparse.ArgumentParser, path: Path | None, unless: str) -> None:
    """A tool replaces its own earlier output, whose start matches `unless`, and no other file."""
    if path and path.is_file():
        with path.open("rb") as file:
            if (start := file.read(200)) and not re.match(unless.encode(), start):
                parser.error(f"{path} exists, and this tool did not write it; choose another name")


@contextmanager
def new_file(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Where to write what takes the place of `path` once the block has ended well."""
    token = uuid.uuid4().hex[:8]
    partial = path.with_name(f".{path.stem}-{token}.part{path.suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.touch(exist_ok=False)
    try:
        yield partial
        try:
            if not overwrite:
                path.touch(exist_ok=False)
        except FileExistsError:
            kept = partial.rename(path.with_stem(f"{path.stem}-{token}"))
            raise OSError(f"another program has written it meanwhile, so this is {kept}") from None
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_hdf5(path: Path, overwrite: bool) -> Iterator[h5py.File]:
    """Built in memory, since HDF5 crashes on a full disk."""
    with new_file(path, overwrite) as partial:
        with h5py.File(content := io.BytesIO(), "w") as file:
            yield file
        partial.write_bytes(content.getbuffer())
