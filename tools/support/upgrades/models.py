"""Gives cached models today's names. Only a run that used one knows what it was fitted on."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from offline_tasks.locks import is_held, new_lock
from support.opened import read_record, shipped_script
from support.upgrades import format1

FORMAT_2_FIT = "3572872d6f02"  # the digest of the fit's code at commit 068e592


def format_1_name(algorithm: str, settings: dict, config: Any, data: str, precision: str) -> str:
    changed = format1.changed_settings(algorithm, settings)
    own = {key: x for key, x in changed.items() if key.startswith("model_") and key != "model_seed"}
    digest = format1.old_digest([data, config.fit_seed, precision, config.n_models, own])
    return f"dynamics-{digest[:16]}.pt"


def format_2_name(config: Any, data: str, precision: str, learn_ends: bool) -> str:
    fit = {key: x for key, x in vars(config).items() if key.startswith("model_")}
    fit |= {"model_seed": config.fit_seed, "n_models": config.n_models}
    fit |= {"normalize": config.normalize, "learn_ends": learn_ends}
    del fit["model_cache"]
    return f"dynamics-{format1.old_digest([data, precision, fit, FORMAT_2_FIT])[:20]}.pt"


def new_names(folder: Path) -> dict[str, str]:
    """For each earlier name that this run's model may have."""
    settings = format1.old_settings(folder)
    if "n_models" not in settings:
        return {}
    algorithm = "moba" if "gru_dim" in settings else "mopo"
    script = shipped_script(algorithm)
    known = settings.keys() & vars(script.Config()).keys()
    config = script.Config(**{key: settings[key] for key in known})
    if "min_explained" not in settings:  # format 1, whose targets were the data's own
        config.normalize = False
    status = folder / "status.json"  # which format 1 lacks, if the run was killed in its fit
    data = read_record(status)["dataset_sha256"] if status.exists() else ""
    data = data or script.load_data(replace(config, device="cpu")).sha256

    names: dict[str, str] = {}
    for precision, learn_ends in product(["fp32", "bf16"], [False, True]):
        new = script.cache_entry(config, data, precision, learn_ends).name
        names[new] = names[format_2_name(config, data, precision, learn_ends)] = new
        if not learn_ends:
            names[format_1_name(algorithm, settings, config, data, precision)] = new
    return names


def upgrade_model(path: Path, names: dict[str, str]) -> str:
    if path.name not in names:
        raise ValueError("left as it is: name the folder of a run that used it, too")
    if (new := path.with_name(names[path.name])) == path:
        return "up to date"
    locks = Path(f"{path}.lock"), Path(f"{new}.lock")
    if any(map(is_held, locks)):
        raise ValueError("a process is fitting it")
    with new_lock(locks[0]), new_lock(locks[1]):
        if new.exists():
            return f"left as it is: the same model has been fitted anew as {new.name}"
        if (entry := read_record(path))["format"] == 1:
            format1.write(
                path, entry | {"format": 2, "state": format1.with_plain_targets(entry["state"])}
            )
        path.rename(new)
    return f"upgraded, as {new.name}"
