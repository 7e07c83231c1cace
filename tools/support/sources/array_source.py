"""Turns an .npz or HDF5 file of arrays into steps."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from offline_tasks import episodes, formats
from offline_tasks.formats import Arrays
from support.sources import order, roles
from support.sources.steps import Steps, far_out, outlier_message


def refuse_unknown_flags(file: Any, unused: list[str], arrays: Arrays) -> None:
    """One that is 0 in some rows and has one other value may mark endings, by any convention."""
    terminals, timeouts = arrays["terminals"], arrays.get("timeouts", False)
    for name in unused:
        try:
            values = formats.read_array(file, name)
        except ValueError:  # Python objects
            continue
        if values.dtype.kind not in "biuf" or values.size != len(terminals):
            continue
        flag = values.ravel() != 0
        is_known = any((flag == x).all() for x in (terminals, timeouts, terminals | timeouts))
        if len(np.unique(values)) == 2 and not flag.all() and not is_known:
            raise ValueError(
                f"{name} looks like a flag, and is not 0 in {flag.sum():,} of {len(flag):,} rows. "
                "Say what it means: --terminal (a true ending), --timeout (any other end), --start "
                "(an episode's first row), --discount (0 at a true ending) or --ignore"
            )


def settle_done(arrays: Arrays, name: str, meaning: str | None, limit: int | None) -> Arrays:
    """`terminals` holds a flag that may be true at time limits too."""
    done, cuts = arrays["terminals"], arrays.get("timeouts", np.zeros(len(arrays["rewards"]), bool))
    ends = np.flatnonzero(done | cuts)
    lengths = np.diff(ends, prepend=-1)
    at_limit = np.zeros(len(done), bool)
    if limit:
        at_limit[ends[lengths >= limit]] = True
    elif meaning == "timeout":
        at_limit = done
    elif not meaning and done.any() and not cuts[:-1].any():
        longest = f"{(lengths == lengths.max()).sum():,} of {len(ends):,} episodes"
        raise ValueError(
            f"{name} may mark true endings, time limits or both: {longest} have the greatest "
            f"length, {lengths.max():,}. Pass --done terminal, --done timeout or --step_limit N"
        )
    return arrays | {"terminals": done & ~at_limit, "timeouts": cuts | at_limit}


def with_ends(source: Arrays, args: Namespace) -> Arrays:
    """Its other ways to mark them become `terminals` and `timeouts`."""
    arrays = formats.from_transitions(source)
    if "discounts" in source:
        arrays["terminals"] |= source["discounts"] == 0
    marks = [np.r_[source["starts"][1:] != 0, True]] if "starts" in source else []
    marks += [formats.neorl_ends(source)] if "index" in source else []
    marks += [source["episode_terminals"].ravel() != 0] if "episode_terminals" in source else []
    if marks:
        arrays["timeouts"] = np.any(marks, 0) | arrays.get("timeouts", False)
    if source.keys() & {"episode", "time"}:
        labels = source.get("episode", np.zeros(len(arrays["rewards"])))
        rows, ends, _ = order.arrange(labels, source.get("time"), args, "row {}".format)
        arrays = {key: array[rows] for key, array in arrays.items()}
        arrays["timeouts"] = ends | arrays.get("timeouts", False)
    return arrays


def with_rewards_on_time(steps: Steps) -> None:
    """Before d3rlpy 1.0, a row held the reward and the ending of the step that led to it."""
    ends, arrays = steps.ends, steps.arrays
    following = {"next_observations": arrays["observations"]}
    following |= {key: arrays[key] for key in ("rewards", "terminals")}
    arrays |= {key: np.roll(array, -1, 0) for key, array in following.items()}
    arrays["timeouts"] = ends
    steps.drop(ends, "only hold an episode's last state")


def settle_outliers(steps: Steps, answer: str | None) -> None:
    keys = [] if answer == "keep" else steps.arrays.keys() & set(roles.SEVERAL)
    found = np.zeros(len(steps.ends), bool)
    for key in sorted(keys):
        for i, column in enumerate(steps.arrays[key].T):
            found |= (far := far_out(column))
            if far.any() and not answer:
                row = far.argmax()
                raise ValueError(outlier_message(f"row {row}", f"{key}[{i}]", column[row]))
    steps.drop(found, "have an outlier")


def own_text(file: Any, name: str) -> str:
    """What one of this project's files says of itself."""
    text = np.asarray(file.get(name, "")).item()
    return text.decode() if isinstance(text, bytes) else str(text)


def read(path: Path, args: Namespace, env: Any) -> Steps:
    with formats.open_arrays(path) as file:
        names = [name for name in formats.array_names(file) if not name.startswith("metadata/")]
        if {"columns", "num_episodes"} <= set(names):
            return Steps(formats.from_d3rlpy2(file), f"the d3rlpy file {path.name}")
        given = roles.choose(roles.patterns(args), names)
        named = {name for found in given.values() for name in found}
        chosen = formats.usual_names([name for name in names if name not in named]) | given
        is_neorl = {"next_obs", "index"} <= set(names)
        own = ["index"] if is_neorl else ["episode_terminals", "discrete_action"]
        own = [name for name in own if name in names]
        unused = roles.say_what_is_used(chosen | ({"the format's own": own} if own else {}), names)
        chosen.pop("ignored", None)
        source = {name: formats.read_array(file, name) for name in own}
        source |= formats.gather(file, chosen)
        refuse_unknown_flags(file, unused, formats.from_transitions(source))
        steps = Steps({}, f"{'NeoRL file' if is_neorl else 'transitions in'} {path.name}")
        if origin := own_text(file, "metadata/origin"):
            steps.origin += f" ({origin})"
        if not given:
            steps.columns = json.loads(own_text(file, "metadata/columns") or "{}")
    task = env and env.unwrapped
    if is_neorl and hasattr(task, "healthy_bounds"):
        steps.arrays = formats.from_neorl(source, task.healthy_bounds)
        return steps
    if source.get("discrete_action"):
        raise ValueError("its actions are discrete, and these methods' are continuous")

    is_done = not args.terminal and chosen.get("terminals", [""])[0].lower().startswith("done")
    if is_done and "timeouts" in source:
        source["terminals"] = source["terminals"] * (source["timeouts"] == 0)
    arrays = with_ends(source, args)
    limit = args.step_limit or (env and not args.done and env.spec.max_episode_steps)
    if "timeouts" in arrays:
        arrays["timeouts"] &= ~arrays["terminals"]
    if is_done and "timeouts" not in chosen:
        arrays = settle_done(arrays, chosen["terminals"][0], args.done, limit)
    elif not arrays.keys() & {"timeouts", "next_observations"} and not args.done:
        if not limit:
            print("note: without --step_limit or --env, only the terminals end episodes")
        arrays["timeouts"] = episodes.timeouts_at(limit, arrays["terminals"])
    elif args.step_limit or (args.done and "timeouts" not in arrays):
        raise ValueError("--done and --step_limit have no ends to settle in this file")
    elif args.done == "terminal":
        arrays["terminals"] |= arrays["timeouts"]
        arrays["timeouts"][:] = False
    steps.arrays = arrays
    steps.terminals_come_in_runs = getattr(task, "terminals_come_in_runs", False)
    if "discrete_action" in own and "version" not in names:
        with_rewards_on_time(steps)
    else:
        steps.settle_resets(args.reset_steps)
    settle_outliers(steps, args.outliers)
    return steps
