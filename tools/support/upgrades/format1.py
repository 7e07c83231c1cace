"""Turns the files of format 1 into today's.

Each file is replaced whole or not at all, and nothing that it held is dropped. A run keeps its
folder's name. Its status.json is written last, and tells the script which run the folder holds.
"""

import hashlib
import io
import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from offline_tasks.locks import is_held, new_lock
from support.common import new_file
from support.opened import read_record, shipped_script
from support.runs import FOLDER, read_run, read_settings

ORIGINAL_CONFIG = "config.format1.yaml"
IN_THE_WEIGHTS = (  # so that a run with `load_model` had its parent's, whatever it recorded
    "normalize|orthogonal_init|policy_log_std_multiplier|model_(seed|lr|batch_size|patience|max_passes)"
)
Record = dict[str, Any]

# Format 1 named a run or a model by the settings that differed from the defaults of its time.
HISTORY = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def write(path: Path, content: bytes | Record) -> None:
    if isinstance(content, dict) and path.suffix == ".json":
        content = f"{json.dumps(content, indent=2)}\n".encode()
    elif isinstance(content, dict):
        torch.save(content, archive := io.BytesIO())
        content = archive.getvalue()
    with new_file(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def old_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changed_settings(algorithm: str, settings: Record) -> Record:
    defaults = HISTORY[algorithm]["defaults"]
    return {key: settings[key] for key in defaults if settings[key] != defaults[key]}


def old_settings(folder: Path) -> Record:
    """Empty where a checkpoint was kept without its config.yaml."""
    for name in ORIGINAL_CONFIG, "config.yaml":
        if (folder / name).exists():
            return yaml.load((folder / name).read_bytes(), yaml.CSafeLoader)
    return {}


def parent_folder(settings: Record) -> Path | None:
    """Of the checkpoint that `load_model` named, if that is still there."""
    path = Path(settings["load_model"]).expanduser()
    if not (settings["load_model"] and path.exists()):
        return None
    return path if path.is_dir() else path.parent


def used_config(algorithm: str, settings: Record) -> tuple[Any, Record]:
    """Today's Config with the values that the run used, and the retired ones that it changed."""
    script, history = shipped_script(algorithm), HISTORY[algorithm]
    settings = settings | history.get("newer_settings", {})
    if "reward_scale" in settings and not settings["normalize_reward"]:  # format 1 ignored them
        settings |= {"reward_scale": 1.0, "reward_bias": 0.0}
    if (parent := parent_folder(settings)) and (inherited := old_settings(parent)):
        settings |= {key: x for key, x in inherited.items() if re.fullmatch(IN_THE_WEIGHTS, key)}
    defaults = vars(script.Config())
    if unknown := settings.keys() - defaults.keys() - history["defaults"].keys():
        raise ValueError(f"it has the setting {min(unknown)}, so only its own script can open it")
    retired = {k: x for k, x in changed_settings(algorithm, settings).items() if k not in defaults}
    floats = [key for key in settings if isinstance(defaults.get(key), float)]
    settings |= {key: float(settings[key]) for key in floats}
    config = script.Config(**{key: x for key, x in settings.items() if key in defaults})
    return replace(config, **{key: defaults[key] for key in config.unused()}), retired


def find_sources(folder: Path, config: Any, record: Record, moved: list[Path]) -> list[Any]:
    """The data's hash, and what identifies a `load_model` checkpoint."""
    parent = []
    if config.load_model:
        path = Path(config.load_model).expanduser()
        loaded = read_record(path / "checkpoint.pt" if path.is_dir() else path)["progress"]
        parent = [loaded["id"], loaded["step"]]
    if record["dataset_sha256"]:
        return [record["dataset_sha256"], *parent]

    # An unfinished run recorded its data only in the digest in its folder's name.
    changed = changed_settings(record["algorithm"], old_settings(folder))
    cause = "its data is not what the run trained on, or the folder was renamed"
    for dataset in config.dataset, *map(str, moved):
        try:
            data = shipped_script(record["algorithm"]).load_data(
                replace(config, dataset=dataset, device="cpu")
            )
        except SystemExit as refusal:
            cause = str(refusal).removeprefix("error: ")
            continue
        sources = [data.sha256, *parent]
        digest = old_digest([record["algorithm"], sources, changed])[:10]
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


def rewrite_files(algorithm: str, folder: Path, records: dict[str, Record]) -> tuple[Any, Record]:
    """Returns what `used_config` does, if the run recorded its settings."""
    config, retired, text = None, Record(), b"{}"
    if settings := old_settings(folder):
        config, retired = used_config(algorithm, settings)
        text = yaml.safe_dump(
            vars(config) | retired | {"existing": "auto"}, sort_keys=False
        ).encode()
        if not (folder / ORIGINAL_CONFIG).exists():
            write(folder / ORIGINAL_CONFIG, (folder / "config.yaml").read_bytes())
        write(folder / "config.yaml", text)
    for name, old in records.items():
        if old["format"] == 2:
            continue
        if name == "checkpoint.pt":
            records[name] = new_checkpoint(old, config, text.decode())
        else:
            first_step = old["steps"] - (config.max_timesteps if config else old["steps"])
            added = {"code": code_versions(old, first_step), "runaway_q_step": None}
            records[name] = old | added | {"format": 2, "reward_unit": 1.0}
        write(folder / name, records[name])
    return config, retired


def is_from_a_copy(folder: Path, record: Record) -> bool:
    released = record["script_sha256"] == HISTORY[record["algorithm"]]["script_sha256"]
    named = re.search(FOLDER, folder.name) and not folder.name.startswith(f"{record['algorithm']}-")
    return bool(named and not released)


def how_it_stands(folder: Path, status: Record) -> str:
    """Of a run in today's format. Empty if it has to be upgraded again, for newer settings."""
    if status["algorithm"] not in HISTORY:  # a user's own method, which has no other release
        return "up to date"
    copy = folder / "scripts" / f"{status['code'][-1]['version']}.py"
    if read_settings(folder).keys() == vars(shipped_script(status["algorithm"]).Config()).keys():
        return "up to date"
    if not copy.exists():
        return ""
    if (folder / "result.json").exists():
        return "up to date"
    flags = [f"--config={folder / 'config.yaml'}", f"--name={read_run(folder).name}"]
    command = shlex.join(["python", str(copy), *flags, f"--checkpoints_path={folder.parent}"])
    return f"its script has other settings than today's. Finish it with: {command}"


def upgrade_run(folder: Path, moved: list[Path], copies: bool) -> str:
    status = read_record(path) if (path := folder / "status.json").exists() else {}
    if status.get("identity") and (outcome := how_it_stands(folder, status)):
        return outcome
    if is_held(folder / ".lock"):
        raise ValueError("a process is running in it")
    with new_lock(folder / ".lock"):
        return upgrade_locked_run(folder, moved, copies, status)


def upgrade_locked_run(folder: Path, moved: list[Path], copies: bool, known: Record) -> str:
    names = [name for name in ("checkpoint.pt", "result.json") if (folder / name).exists()]
    if not names:
        return "left as it is: the run had saved nothing"
    records = {name: read_record(folder / name) for name in names}
    script = shipped_script(algorithm := records[names[-1]]["algorithm"])
    if is_from_a_copy(folder, records[names[-1]]) and not (copies or known):
        return "left as it is, for the copy of a script that wrote it (see --any_script_version)"

    config, retired = rewrite_files(algorithm, folder, records)
    record = records[names[-1]]
    progress = record.get("progress") or record | {"step": record["steps"]}
    status: Record = {"format": 2, "status": "finished" if "result.json" in records else "stopped"}
    status |= {"algorithm": algorithm, "precision": progress["precision"]}
    status |= {
        "step": progress["step"],
        "identity": "",
        "dataset_sha256": known.get("dataset_sha256", ""),
    }
    status |= {"code": progress["code"], "runaway_q_step": None}
    try:
        if not config:
            return "upgraded for --load_model; without its config.yaml, it cannot resume"
        sources = find_sources(folder, config, status | record, moved)
        status["dataset_sha256"] = sources[0]
        if retired:
            return f"upgraded for the tools; without {min(retired)}, no script can resume it"
        status["identity"] = script.identify(config, *sources)
    except (ValueError, SystemExit) as error:
        cause = str(error).removeprefix("error: ")
        raise ValueError(f"its files are upgraded, but no command finds it yet: {cause}") from None
    finally:
        write(folder / "status.json", status)
    return "upgraded"
