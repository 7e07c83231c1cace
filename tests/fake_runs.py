"""Run folders with chosen scores, for the tools that read them."""

import json
from itertools import count

import yaml

NUMBERS = count()


def write_run(
    root,
    score,
    seed=0,
    algorithm="td3_bc",
    env="hopper-medium-v2",
    stem=None,
    result=None,
    **settings,
):
    settings = {
        "env": env,
        "seed": seed,
        "dataset": "",
        "name": "",
        "max_timesteps": 30,
        "tau": 0.005,
    } | settings
    folder = root / f"{stem or algorithm}-{env}-seed{seed}-{next(NUMBERS):010x}"
    folder.mkdir(parents=True)
    outcome = {
        "format": 1,
        "algorithm": algorithm,
        "env": env,
        "seed": seed,
        "steps": settings["max_timesteps"],
    }
    outcome |= {"final_score": score, "final_return": 30 * score, "script_sha256": "a" * 64}
    outcome |= {"dataset_sha256": "d" * 64, "dataset_origin": "the task's own"} | (result or {})
    (folder / "config.yaml").write_text(yaml.dump(settings, Dumper=yaml.CSafeDumper))
    (folder / "result.json").write_text(json.dumps(outcome))
    log = [
        {"step": step, "d4rl_normalized_score": score * step / 30, "q_mean": step}
        for step in (10, 15, 30)
    ]
    log = [row | {"eval_return": 30 * row["d4rl_normalized_score"]} for row in log]
    log[-1] |= {"step": outcome["steps"], "eval_return": outcome["final_return"]}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    return folder


def write_seeds(root, scores, **options):
    return [write_run(root, score, seed, **options) for seed, score in enumerate(scores)]


def cut(folder, status, lines):
    """Make a run one that ended early, in the middle of writing a line."""
    outcome = json.loads((folder / "result.json").read_text())
    (folder / "result.json").unlink()
    facts = {key: outcome[key] for key in ("algorithm", "dataset_sha256", "dataset_origin")}
    facts |= {"format": 2, "code": [{"version": "a" * 12, "after_step": 0}]}
    (folder / "status.json").write_text(json.dumps(facts | {"status": status, "step": 25}))
    log = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(log[:lines]) + '{"step": ')
    return folder
