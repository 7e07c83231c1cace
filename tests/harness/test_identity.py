"""What makes a run the same run: the values of its settings, its data, and its code."""

import sys
from types import SimpleNamespace

import pytest
import report
import sweep
from helpers import checkpoint, harness, no_export, result
from interruptions import cut_short

pytestmark = [harness, no_export]
COMMENTS = (
    ('"""TD3+BC: TD3 with', '# Mine.\n"""My TD3 with'),
    ("\nclass Actor(MLP):", "\n\nclass Actor(\n MLP):"),
)
OTHER_LOSS = "q.abs().mean().detach() + cloning", "q.abs().mean().detach() + 2 * cloning"


def test_what_the_identity_covers(runner, arrays):
    def identity(sha256="data", **settings):
        return runner.script.identify(runner.config(**settings), sha256)

    same = {"device": "auto", "threads": 2, "compile": True, "existing": "resume", "log_freq": 7}
    same |= {
        "track": True,
        "project": "p",
        "group": "g",
        "keep_policies": 3,
        "checkpoint_seconds": 1,
    }
    assert identity(**same, dataset="moved.hdf5", discount=0.99) == identity()
    changes = {"discount": 0.9, "max_timesteps": 13, "precision": "bf16", "eval_freq": 5, "seed": 1}
    changes |= {"env_kwargs": "{a: 1}", "action_low": -9}
    others = {identity(**{key: value}) for key, value in changes.items()}
    assert len({identity(), identity("other data"), *others}) == 2 + len(changes)
    before = runner.load(arrays).sha256
    arrays["rewards"][5] += 1e-3
    assert runner.load(arrays).sha256 != before


def test_a_value_counts_the_same_from_a_default_and_from_a_flag(runner):
    first = runner.train()
    runner.edit(("alpha: float = 2.5", "alpha: float = 1"))
    second = runner.train(alpha=1, existing="resume")
    assert second not in (None, first)
    assert runner.train() is None
    assert runner.train(alpha=2.5, existing="resume") is None


def test_a_stopped_run_is_not_resumed_under_an_edited_default(runner):
    stopped = cut_short(runner)
    runner.edit(("discount: float = 0.99", "discount: float = 0.5"))
    assert runner.train(existing="resume") not in (None, stopped)
    assert "discount: 0.99" in (stopped / "config.yaml").read_text()
    assert checkpoint(stopped)["progress"]["step"] == 4


def test_comments_docstrings_and_layout_are_not_code(runner, write_grid, capsys):
    runner.train()
    runner.edit(*COMMENTS)
    assert runner.train() is None
    grid = write_grid()
    with open(grid, "r+") as file:
        text = file.read().replace("scripts: td3_bc", f"scripts: {runner.script.__file__}")
        file.seek(0)
        file.write(text)
    assert sweep.main([grid]) == 0
    assert "Runs finished: 1 of 1" in capsys.readouterr().err


@pytest.mark.parametrize("finished", [False, True])
def test_other_code_stops_and_offers_the_choice(runner, finished):
    runner.train() if finished else cut_short(runner)
    runner.edit(OTHER_LOSS)
    message = runner.refuse()
    assert "--existing resume" in message and "--existing restart" in message


def test_a_run_keeps_each_version_that_worked_on_it_and_a_report_says_so(runner, capsys):
    folder, first = cut_short(runner), runner.script
    runner.edit(OTHER_LOSS)
    runner.train(existing="resume")
    versions = [(entry["version"], entry["after_step"]) for entry in result(folder)["code"]]
    assert versions == [(first.CODE, 0), (runner.script.CODE, 4)]
    copies = {path.stem: path.read_bytes() for path in folder.glob("scripts/*")}
    assert copies == {script.CODE: script.SOURCE for script in (first, runner.script)}
    report.main([str(folder), "--any_script_version"])
    assert "changed during it, after update 4" in capsys.readouterr().out


def test_an_unfinished_run_is_not_started_again_once_the_script_has_other_settings(runner):
    folder = cut_short(runner)
    runner.edit(("    seed: int", "    coef: float = 1  # mine\n    seed: int"))
    assert f"{folder} is unfinished" in runner.refuse()
    assert runner.train(existing="restart") not in (None, folder)
    assert checkpoint(folder)["progress"]["step"] == 4


def test_a_run_records_the_version_of_its_environments_code(script, tmp_path, monkeypatch):
    def version(source):
        (tmp_path / "mine.py").write_text(source)
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(__file__=tmp_path / "mine.py"))
        return script.env_code(type("Task", (), {"__module__": "mine"})())

    assert version("pay = 1") == version("pay = 1  # a comment") != version("pay = 2")
