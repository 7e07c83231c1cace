"""Each script stands alone, and the copies of what they share stay the same."""

import ast
import difflib
import re
import shutil
import subprocess
import sys

import gymnasium as gym
import moba
import mopo
import numpy as np
import pytest
from evaluate import play
from helpers import CURE_SCRIPTS, ROOT, SCRIPTS, flags, quick_for_one, result, tiny, write_hdf5
from support.policies import load_policy


def source(name):
    return (ROOT / "algorithms" / f"{name}.py").read_text()


def assert_same_text(first, second):
    assert first == second, "\n" + "".join(
        difflib.unified_diff(first.splitlines(True), second.splitlines(True), n=1)
    )


@pytest.mark.parametrize("name", SCRIPTS[1:])
def test_the_harness_is_identical(name):
    harness = re.compile(r"^# -+ The harness.*", re.DOTALL | re.MULTILINE)
    assert_same_text(harness.search(source(SCRIPTS[0]))[0], harness.search(source(name))[0])


def definitions(name):
    """The code of each function and method."""
    found = {}
    for node in ast.parse(source(name)).body:
        for part in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(part, ast.FunctionDef):
                found[node.name, part.name] = ast.unparse(part)
    return found


CHANGED = {
    "cure_cql": "actor_loss batch bellman_target critic_loss draw policy train update",
    "cure_td3_bc": "batch bellman_target draw policy train update",
}


@pytest.mark.parametrize("name", CURE_SCRIPTS)
def test_cure_changes_only_these_of_its_baselines_functions(name):
    baseline, cure = definitions(name.removeprefix("cure_")), definitions(name)
    changed = {key[1] for key, code in baseline.items() if cure[key] != code}
    assert changed == {"__init__", "__post_init__", "unused", *CHANGED[name].split()}


def test_mopo_and_moba_fit_and_cache_the_same_model():
    """They share cache entries."""
    mopos, mobas = (
        x.cache_entry(x.Config(n_models=7), "data", "fp32", False) for x in (mopo, moba)
    )
    assert mopos == mobas
    for part in (
        r"^# -+ The model and its fit.*?^(# -+ The model ends)",
        r"^# -+ The model's cache.*?^(# -+ Training)",
    ):
        first, second = (
            re.search(part, source(name), re.DOTALL | re.MULTILINE) for name in ("mopo", "moba")
        )
        assert_same_text(first[0].removesuffix(first[1]), second[0].removesuffix(second[1]))


def test_a_script_imports_nothing_of_this_project(script):
    imports = [
        node for node in ast.walk(ast.parse(source(script.ALGORITHM))) if hasattr(node, "names")
    ]
    modules = {
        (getattr(node, "module", None) or alias.name).split(".")[0]
        for node in imports
        for alias in node.names
    }
    assert modules - sys.stdlib_module_names == {
        *("gymnasium", "h5py", "numpy", "pyrallis", "torch", "tqdm", "yaml")
    }


@quick_for_one
def test_a_renamed_copy_trains_alone_in_an_empty_folder(script, tmp_path):
    shutil.copy(script.__file__, tmp_path / "mine.py")
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.normal(size=(400, 3)),
        "actions": rng.uniform(-2, 2, 400),
        "rewards": rng.random(400),
    }
    write_hdf5(
        tmp_path / "data.hdf5", arrays | {"terminals": np.zeros(400), "timeouts": np.zeros(400)}
    )
    (tmp_path / "mine.yaml").write_text(
        f"env: Pendulum-v1\n{script.ALGORITHM}:\n  max_timesteps: 6\n"
    )
    # A module set to None cannot be imported.
    program = (
        "import runpy, sys; sys.modules.update(offline_tasks=None, mujoco=None, wandb=None)\n"
        "runpy.run_path('mine.py', run_name='__main__')"
    )
    settings = flags(
        tiny(script) | {"config": "mine.yaml", "dataset": "data.hdf5", "n_episodes": 1}
    )
    subprocess.run([sys.executable, "-I", "-c", program, *settings], cwd=tmp_path, check=True)
    (folder,) = tmp_path.glob("runs/mine-Pendulum-v1-seed0-*")
    assert result(folder)["steps"] == 6
    env = gym.make("Pendulum-v1")
    policy = load_policy(str(folder / "policy.pt2"), env, None)
    replayed = play(env, policy, script.derive_seed(0, "episode", 0))
    assert result(folder)["final_return"] == pytest.approx(replayed, rel=1e-3)


def test_a_script_uses_no_private_name_of_pytorch(script):
    assert re.findall(r"torch[\w.]*\.(?!__version__)_\w+", source(script.ALGORITHM)) == []
