"""What a source gave, in D4RL's layout: its checks, its summary and its file."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from offline_tasks.formats import Arrays
from support.common import new_hdf5

MOST_LISTED = 60  # columns in a summary


def far_out(values: np.ndarray) -> np.ndarray:
    """The few that are ten times as far from the median as all others, like a logger's -9999."""
    finite = values[np.isfinite(values)]
    if len(finite) < 10:
        return np.zeros(len(values), bool)
    distances = np.abs(values - np.median(finite))
    tail = np.sort(distances[np.isfinite(values)])[int(0.8 * len(finite)) :]
    jumps = (tail[1:] > 10 * tail[:-1]) & (tail[:-1] > 0)
    return distances > (tail[jumps.argmax()] if jumps.any() else np.inf)


def outlier_message(where: str, name: str, value: float) -> str:
    remedy = "Pass --outliers drop if it is an error code or a total, or --outliers keep"
    return f"{where}, column {name}, has {value:.6g}, far from all its usual values. {remedy}"


@dataclass
class Steps:
    arrays: Arrays
    origin: str
    columns: dict[str, Any] = field(default_factory=dict)  # names of observations and actions
    env_flags: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by the reason
    terminals_come_in_runs: bool = False  # as in AntMaze

    @property
    def ends(self) -> np.ndarray:
        """As the scripts find them."""
        arrays = self.arrays
        in_runs = self.terminals_come_in_runs and "next_observations" not in arrays
        ends = arrays["terminals"] & (not in_runs)
        if "timeouts" in arrays:
            ends |= arrays["timeouts"]
        else:
            ends[:-1] |= (arrays["next_observations"][:-1] != arrays["observations"][1:]).any(1)
        ends[-1] = True
        return ends

    @property
    def trained(self) -> np.ndarray:
        """A row needs a next state, unless it is a terminal."""
        return self.arrays["terminals"] | ~self.ends | ("next_observations" in self.arrays)

    def drop(self, rows: np.ndarray, reason: str) -> None:
        """The row before each is cut off as at a time limit."""
        if rows.all():
            raise ValueError(f"all its rows {reason}")
        if rows.any():
            cuts = (self.ends | np.r_[rows[1:], False]) & ~self.arrays["terminals"]
            self.arrays["timeouts"] = cuts | self.arrays.get("timeouts", False)
            self.arrays = {key: array[~rows] for key, array in self.arrays.items()}
            self.dropped[reason] += int(rows.sum())

    def settle_resets(self, answer: str | None) -> None:
        """After an episode, a vector environment spends a step on the reset, and pays 0 for it."""
        arrays, resets = self.arrays, np.r_[False, self.ends[:-1]]
        if answer == "drop":
            self.drop(resets, "are reset steps")
        elif not answer and resets.any() and not arrays["rewards"][resets].any():
            is_odd = resets.sum() > 1 and (arrays["rewards"] != 0).mean() > 0.5
            if (following := arrays.get("next_observations")) is not None:
                is_odd |= (following[np.roll(resets, -1)] == arrays["observations"][resets]).all()
            if is_odd:
                raise ValueError(
                    "the row after each episode earns 0, like the reset step of a vector "
                    "environment. Pass --reset_steps drop or --reset_steps keep. If the rewards "
                    "are logged a row late, move them up first"
                )

    def check(self, ends_are_settled: bool = False) -> None:
        sizes, trained = np.abs(self.arrays["rewards"]), self.trained
        if not trained.any():
            raise ValueError("no row has a next state")
        lost = sizes[~trained]
        is_most = lost.sum() > 0.1 * sizes.sum() and lost.mean() > 5 * sizes[trained].mean()
        if is_most and not (ends_are_settled and sizes[trained].any()):
            raise ValueError(
                f"{lost.sum() / sizes.sum():.0%} of its reward is on the last rows of episodes, "
                "which have no next state to train on. Pass --done terminal if an episode is over "
                "there, or --done timeout to go without that reward"
            )

    def keep_share(self, share: float, best: bool, seed: int) -> None:
        ends, terminals = self.ends, self.arrays["terminals"]
        repeated, half = terminals & np.roll(terminals, 1) & ends, terminals.sum() / 2
        if repeated.sum() > half and (~ends).sum() > half:
            raise ValueError("its terminals come in runs; name its task with --env, as for AntMaze")
        episodes = ends.cumsum() - ends
        returns = np.bincount(episodes, self.arrays["rewards"])
        order = np.random.default_rng(seed).permutation(len(returns))  # which also breaks ties
        if best:
            order = order[np.argsort(-returns[order], kind="stable")]
        kept = order[: max(1, round(share * len(returns)))]
        self.drop(~np.isin(episodes, kept), "are in the other episodes")
        which = "the best" if best else f"at random, with seed {seed},"
        self.origin += f", {which} {len(kept):,} of its {len(returns):,} episodes"

    def summary(self) -> str:
        arrays, trained, ends = self.arrays, self.trained, self.ends
        dropped = self.dropped + Counter({"end an episode with no next state": (~trained).sum()})
        episodes = len(np.unique((ends.cumsum() - ends)[trained]))
        mean = arrays["rewards"][trained].sum(dtype=float) / episodes
        lines = [f"{trained.sum():,} rows of {trained.sum() + dropped.total():,}"]
        lines += [f"  without {count:,} that {reason}" for reason, count in dropped.items()]
        lines.append(f"{episodes:,} episodes, {arrays['terminals'].sum():,} terminals")
        lines.append(f"a mean return of {mean:.4g}")
        for key in "observations", "actions", "rewards":
            values = arrays[key].reshape(len(trained), -1)[trained]
            names = self.columns.get(key) or [f"{key}[{i}]" for i in range(values.shape[1])]
            names = ["reward"] if key == "rewards" else names
            ranges = list(zip(names, values.min(0), values.max(0), strict=True))
            lines += [f"{x}: {low:.6g} to {high:.6g}" for x, low, high in ranges[:MOST_LISTED]]
            if ranges[MOST_LISTED:]:
                lines.append(f"and {len(ranges) - MOST_LISTED:,} more {key}")
        return "".join(["Training will see:", *(f"\n  {line}" for line in lines)])

    def write(self, path: Path, overwrite: bool) -> None:
        metadata = {"metadata/origin": f"converted from {self.origin}"}
        metadata |= {"metadata/columns": json.dumps(self.columns)} if self.columns else {}
        with new_hdf5(path, overwrite) as file:
            file.update(self.arrays | metadata)
