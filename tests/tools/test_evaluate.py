"""tools/evaluate.py."""

import evaluate
import gymnasium as gym
import imageio.v2 as imageio
import pytest
from helpers import refusal, result
from interruptions import cut_short
from support.policies import exported_policy

td3_bc = pytest.mark.parametrize("script", ["td3_bc"], indirect=True)


@pytest.mark.parametrize("script", ["td3_bc", "moba"], indirect=True)
def test_from_the_runs_own_starts_it_gets_the_runs_last_evaluation(runner):
    folder = runner.train()
    env, policy = gym.make("Drift-v0"), exported_policy(folder / "policy.pt2")
    returns = [
        evaluate.play(env, policy, runner.script.derive_seed(0, "episode", episode))
        for episode in range(2)
    ]
    assert sum(returns) / 2 == pytest.approx(
        result(folder)["last_evaluation"]["eval_return"], rel=1e-5
    )


@td3_bc
def test_it_prints_the_mean_and_its_standard_error(runner, monkeypatch, capsys):
    folder, seeds = runner.train(), []
    monkeypatch.setattr(
        evaluate, "play", lambda env, policy, seed: seeds.append(seed) or [2, 4, 12][len(seeds) - 1]
    )
    evaluate.main([str(folder), "--episodes", "3"])
    # Sqrt(28 / 3).
    assert capsys.readouterr().out.endswith("Return: 6.00 ± 3.06\nScore: 15.00 ± 7.64\n")
    assert len(set(seeds)) == 3


@td3_bc
def test_a_video_has_a_frame_for_each_step(runner, tmp_path):
    video = tmp_path / "videos/policy.mp4"
    evaluate.main(
        [
            str(runner.train() / "policy.pt2"),
            "--env",
            "Filmed-v0",
            "--episodes",
            "1",
            "--video",
            str(video),
        ]
    )
    assert [frame.shape for frame in imageio.mimread(video)] == [(16, 24, 3)] * 20


@td3_bc
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_refusals(runner, tmp_path):
    folder = runner.train()
    assert "observation size" in refusal(evaluate.main, [str(folder), "--env", "HiddenWiring-v0"])
    assert "cannot record" in refusal(
        evaluate.main, [str(folder), "--video", str(tmp_path / "no.mp4")]
    )
    assert not list(tmp_path.glob("*.mp4"))
    (folder / "policy.pt2").write_text("cut")
    assert "policy.pt2" in refusal(evaluate.main, [str(folder)])


@td3_bc
def test_a_kept_policy_of_a_stopped_run_plays_in_that_runs_environment(runner, capsys):
    folder = cut_short(runner, keep_policies=3, env="Adjustable-v0", env_kwargs="{pay: 3}")
    assert "policies of steps 4" in refusal(evaluate.main, [str(folder), "--step", "8"])
    for words in [folder], [folder, "--step", 4], [folder / "policies/4.pt2"]:
        evaluate.main([*map(str, words), "--episodes", "1"])
        assert "Return: 60.00" in capsys.readouterr().out


@td3_bc
def test_env_kwargs_can_replace_the_runs(runner, capsys):
    folder = runner.train(env="Adjustable-v0", env_kwargs="{pay: 3}")
    evaluate.main([str(folder), "--episodes", "1", "--env_kwargs", "{pay: 5e-1}"])
    assert "Return: 10.00" in capsys.readouterr().out
