"""Which of a source's columns or arrays plays which part."""

from argparse import Namespace

from support.common import matching, suggest

# For each part: the flag that names its source, and that flag's help.
ROLES = {
    "observations": ("observations", "what was known before the action; * matches any text"),
    "actions": ("actions", "what was done"),
    "rewards": ("reward", "what that earned; for a table, also a formula in SQL"),
    "terminals": ("terminal", "true where the episode truly ended, as in a failure"),
    "timeouts": ("timeout", "true where the episode was merely cut off"),
    "next_observations": ("next_observations", "if they are not simply the next row's"),
    "episode": ("episode", "the same in all rows of an episode"),
    "time": ("time", "numbers or dates; rows are sorted by it, and a gap ends an episode"),
    "starts": ("start", "an array that is true in an episode's first row"),
    "discounts": ("discount", "an array that is 0 where the episode truly ended"),
    "ignored": ("ignore", "arrays that look like flags, and mark no ending"),
}
SEVERAL = "observations", "actions", "next_observations", "ignored"
Chosen = dict[str, list[str]]


def patterns(args: Namespace) -> Chosen:
    return {role: given for role, (flag, _) in ROLES.items() if (given := getattr(args, flag))}


def resolve(pattern: str, names: list[str]) -> list[str]:
    if not (found := matching(pattern, names)):
        hint = suggest(pattern, names) or "."
        raise ValueError(f"it has nothing named {pattern}{hint} It has: {', '.join(names)}")
    if len(found) > 1 and "*" not in pattern:
        raise ValueError(f"{pattern} could be any of {', '.join(found)}")
    return found


def choose(wanted: Chosen, names: list[str]) -> Chosen:
    """The names that each flag stands for. A * leaves out what another flag has named."""
    chosen: Chosen = {}
    for role, given in reversed(wanted.items()):
        taken = {name for found in chosen.values() for name in found}
        chosen[role] = []
        for pattern in given:
            found = resolve(pattern, [x for x in names if "*" not in pattern or x not in taken])
            if len(found) > 1 and role not in SEVERAL:
                raise ValueError(f"{pattern} could be any of {', '.join(found)}")
            chosen[role] += [name for name in found if name not in chosen[role]]
    if both := set(chosen.get("observations", [])) & set(chosen.get("actions", [])):
        raise ValueError(f"{min(both)} cannot be both an observation and an action")
    return dict(reversed(chosen.items()))


def say_what_is_used(chosen: Chosen, names: list[str]) -> list[str]:
    """Returns the other names."""
    for role, found in chosen.items():
        print(f"{role}: {', '.join(found)}")
    if unused := [x for x in names if x and not any(x in found for found in chosen.values())]:
        print(f"Not used: {', '.join(unused)}")
    return unused
