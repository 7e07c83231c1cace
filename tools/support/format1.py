"""Turns the files of format 1 into today's.

Each file is replaced whole or not at all, and nothing that it held is dropped. A run keeps its
folder's name. Its status.json is written last, and tells the script which run the folder holds.
"""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import yaml

from offline_tasks.locks import is_held, new_lock
from support.runs import FOLDER
from support.shipped import ROOT, import_script

MODELS = f"dynamics-{'?' * 16}.pt"
ORIGINAL_CONFIG = "config.format1.yaml"
Record = dict[str, Any]

# Format 1 named a run or a model by the settings that differed from the defaults of its time.
HISTORY = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def shipped_script(algorithm: str) -> ModuleType:
    if algorithm not in HISTORY:
        raise ValueError(f"it is from {algorithm}, which is not one of this project's scripts")
    return import_script(ROOT / f"algorithms/{algorithm}.py")


def read(path: Path) -> Record:
    """A record of either format, with the scripts' own checks against damage and pickles."""
    record = shipped_script("td3_bc").load_record(path)
    if record["format"] > 2:
        raise ValueError(f"{path.name} has format {record['format']}, newer than this tool's 2")
    return record


def old_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changed_settings(algorithm: str, settings: Record) -> Record:
    defaults = HISTORY[algorithm]["defaults"]
    return {key: settings[key] for key in defaults if settings[key] != defaults[key]}


def old_settings(folder: Path) -> Record:
    """Empty where a checkpoint was kept without its config.yaml."""
    for name in ORIGINAL_CONFIG, "config.yaml":
        if (folder / name).exists():
            return yaml.load((folder / name).read_bytes(), yaml.BaseLoader)
    return {}


def typed(script: ModuleType, settings: Record) -> Record:
    kinds = script.get_type_hints(script.Config)
    if unknown := settings.keys() - kinds.keys():
        raise ValueError(f"it has the setting {min(unknown)}, so only its own script can open it")
    nodes = {key: yaml.compose(json.dumps(x, ensure_ascii=False)) for key, x in settings.items()}
    return {key: script.decode(kinds[key], node) for key, node in nodes.items()}


def parent_folder(settings: Record) -> Path | None:
    """Of the checkpoint that `load_model` named, if that is still there."""
    path = Path(settings["load_model"]).expanduser()
    if not (settings["load_model"] and path.exists()):
        return None
    return path if path.is_dir() else path.parent


def used_config(script: ModuleType, settings: Record) -> Any:
    """Today's Config, with the values that the run used. Format 1 also recorded idle ones."""
    settings = settings | HISTORY[script.ALGORITHM].get("newer_settings", {})
    if "reward_scale" in settings and not settings["normalize_reward"]:
        settings |= {"reward_scale": 1.0, "reward_bias": 0.0}
    if (parent := parent_folder(settings)) and (inherited := old_settings(parent)):
        settings |= typed(script, {key: inherited[key] for key in script.SET_AT_THE_START})
    config, defaults = script.Config(**settings), script.Config()
    return replace(config, **{key: getattr(defaults, key) for key in config.unused()})


def find_sources(
    script: ModuleType, folder: Path, config: Any, record: Record, moved: list[Path]
) -> list[Any]:
    """The data's hash, and what identifies a `load_model` checkpoint."""
    parent = []
    if config.load_model:
        path = Path(config.load_model).expanduser()
        loaded = read(path / "checkpoint.pt" if path.is_dir() else path)["progress"]
        parent = [loaded["id"], loaded["step"]]
    if "dataset_sha256" in record:
        return [record["dataset_sha256"], *parent]

    # An unfinished run recorded its data only in the digest in its folder's name.
    changed = changed_settings(script.ALGORITHM, typed(script, old_settings(folder)))
    cause = "its data is not what the run trained on, or the folder was renamed"
    for dataset in config.dataset, *map(str, moved):
        try:
            data = script.load_data(replace(config, dataset=dataset, device="cpu"))
        except SystemExit as refusal:
            cause = str(refusal).removeprefix("error: ")
            continue
        sources = [data.sha256, *parent]
        digest = old_digest([script.ALGORITHM, sources, changed])[:10]
        if re.search(rf"-{digest}(\.old\d+)?$", folder.name):
            return sources
    raise ValueError(f"{cause}; --dataset says where the data is now")


def code_versions(record: Record, first_step: int) -> list[Record]:
    """Format 1 kept no copy of the script, so its hash stands for its code."""
    return [{"version": record["script_sha256"][:12], "after_step": first_step}]


def with_plain_targets(state: Record) -> Record:
    """A model of format 1 predicts in the data's own units, so its target scaler does nothing."""
    for prefix in "", "model.":
        if (outputs := state.get(f"{prefix}high")) is not None:
            state[f"{prefix}target_scaler.center"] = torch.zeros_like(outputs)
            state[f"{prefix}target_scaler.radius"] = torch.ones_like(outputs)
    return state


def new_checkpoint(old: Record, config: Any, config_text: str) -> Record:
    agent = {key: value for key, value in old["agent"].items() if key != "buffer.step"}
    agent = with_plain_targets(agent) | {"reward_unit": torch.tensor(1.0)}
    progress = old["progress"] | {"code": code_versions(old, old["progress"]["first_step"])}
    step, log, unevaluated = progress["step"], progress["log"], {}

    # After a signal, format 1 left the step's line and its evaluation for the resumed run to make.
    if config and step > (log[-1]["step"] if log else progress["first_step"]):
        last = step == progress["first_step"] + config.max_timesteps
        evaluate = last or step % config.eval_freq == 0
        if evaluate or step % config.log_freq == 0:
            log.append({"step": step, **progress["latest"]})
        if evaluate and config.env:
            parts = "state_scaler.", "actor.", "action_scaler."
            unevaluated[step] = {key: x for key, x in agent.items() if key.startswith(parts)}
    changes = {"agent": agent, "progress": progress, "unevaluated": unevaluated}
    return old | changes | {"format": 2, "config": config_text}


def rewrite_files(script: ModuleType, folder: Path, records: dict[str, Record]) -> Any:
    """Returns the run's Config, if it recorded its settings."""
    config, text = None, b"{}"
    if settings := typed(script, old_settings(folder)):
        config = used_config(script, settings)
        text = script.config_text(config).encode()
        if not (folder / ORIGINAL_CONFIG).exists():
            script.write_whole(folder / ORIGINAL_CONFIG, (folder / "config.yaml").read_bytes())
        script.write_whole(folder / "config.yaml", text)
    for name, old in records.items():
        if old["format"] == 2:
            continue
        if name == "checkpoint.pt":
            records[name] = new_checkpoint(old, config, text.decode())
        else:
            first_step = old["steps"] - (config.max_timesteps if config else old["steps"])
            added = {"code": code_versions(old, first_step), "runaway_q_step": None}
            records[name] = old | added | {"format": 2, "reward_unit": 1.0}
        script.write_whole(folder / name, records[name])
    return config


def is_from_a_copy(folder: Path, record: Record) -> bool:
    released = record["script_sha256"] == HISTORY[record["algorithm"]]["script_sha256"]
    named = re.search(FOLDER, folder.name) and not folder.name.startswith(f"{record['algorithm']}-")
    return bool(named and not released)


def upgrade_run(folder: Path, moved: list[Path], copies: bool) -> str:
    status = folder / "status.json"
    if status.exists() and json.loads(status.read_bytes())["identity"]:
        return "up to date"
    if is_held(folder / ".lock"):
        raise ValueError("a process is running in it")
    with new_lock(folder / ".lock"):
        return upgrade_locked_run(folder, moved, copies)


def upgrade_locked_run(folder: Path, moved: list[Path], copies: bool) -> str:
    names = [name for name in ("checkpoint.pt", "result.json") if (folder / name).exists()]
    if not names:
        return "left as it is: the run had saved nothing"
    records = {name: read(folder / name) for name in names}
    script = shipped_script(records[names[-1]]["algorithm"])
    if is_from_a_copy(folder, records[names[-1]]) and not copies:
        return "left as it is, for the copy of a script that wrote it (see --any_script_version)"

    config = rewrite_files(script, folder, records)
    record = records[names[-1]]
    progress = record.get("progress") or record | {"step": record["steps"]}
    status: Record = {"format": 2, "status": "finished" if "result.json" in records else "stopped"}
    status |= {"algorithm": script.ALGORITHM, "precision": progress["precision"]}
    status |= {"step": progress["step"], "identity": "", "dataset_sha256": ""}
    status |= {"code": progress["code"], "runaway_q_step": None}
    try:
        if not config:
            return "upgraded for --load_model; without its config.yaml, it cannot resume"
        sources = find_sources(script, folder, config, record, moved)
        status |= {"identity": script.identify(config, *sources), "dataset_sha256": sources[0]}
    except (ValueError, SystemExit) as error:
        cause = str(error).removeprefix("error: ")
        raise ValueError(f"its files are upgraded, but no command finds it yet: {cause}") from None
    finally:
        script.write_whole(folder / "status.json", status)
    return "upgraded"


def model_names(folder: Path) -> dict[str, str]:
    """The old and the new name of the model that a run fitted, in either precision."""
    recorded = old_settings(folder)
    if "n_models" not in recorded:
        return {}
    script = shipped_script("moba" if "gru_dim" in recorded else "mopo")
    settings = typed(script, recorded)
    config = script.Config(**settings | {"normalize": False})  # its targets were the data's own
    status = folder / "status.json"  # which a run that was killed in its fit does not get
    data = json.loads(status.read_bytes())["dataset_sha256"] if status.exists() else ""
    data = data or script.load_data(replace(config, device="cpu")).sha256
    changed = changed_settings(script.ALGORITHM, settings)
    own = {key: x for key, x in changed.items() if key.startswith("model_") and key != "model_seed"}
    names = {}
    for precision in "fp32", "bf16":
        digest = old_digest([data, config.fit_seed, precision, config.n_models, own])[:16]
        names[f"dynamics-{digest}.pt"] = script.cache_entry(config, data, precision, False).name
    return names


def upgrade_model(path: Path, runs: list[Path]) -> str:
    """An entry does not say what it was fitted on, so a run that used it has to."""
    for folder in runs:
        with suppress(OSError, ValueError, KeyError, SystemExit):  # a run that says too little
            if name := model_names(folder).get(path.name):
                break
    else:
        raise ValueError("left as it is: name the folder of a run that used it, too")
    new = path.with_name(name)
    locks = Path(f"{path}.lock"), Path(f"{new}.lock")
    if any(map(is_held, locks)):
        raise ValueError("a process is fitting it")
    with new_lock(locks[0]), new_lock(locks[1]):
        if new.exists():
            return f"left as it is: the same model has been fitted anew as {new.name}"
        entry = read(path)
        entry |= {"format": 2, "state": with_plain_targets(entry["state"])}
        shipped_script("mopo").write_whole(path, entry)
        path.rename(new)
    return f"upgraded, as {new.name}"
