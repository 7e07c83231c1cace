"""Flags and layered configs."""

import dataclasses
import inspect
import sys

import collect
import pytest
import torch
import yaml
from helpers import model_free, refusal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


@pytest.fixture
def parse(script, tmp_path):
    """Parse config files with the given contents, then the given flags."""

    def parse(*files, flags=()):
        argv = []
        for number, content in enumerate(files):
            (path := tmp_path / f"{number}.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
            argv += ["--config", str(path)]
        return script.parse_config([*argv, "--dataset", "unused.hdf5", *flags])

    return parse


def test_layers(script, parse):
    sections = "".join(f"{name}:\n  seed: {2 + i}\n" for i, name in reversed(list(enumerate(script.SECTIONS))))
    other = "moba" if script.ALGORITHM == "mopo" else "mopo"
    task = sections + f"seed: 1\nbatch_size: 7\n{other}:\n  seed: 99\n  not_a_setting_here: 1\n"
    assert parse("seed: 1").seed == 1
    assert (parse(task).seed, parse(task).batch_size) == (1 + len(script.SECTIONS), 7)
    assert parse(f"{script.SECTIONS[0]}:\n  seed: 2\nseed: 1").seed == 2
    assert (parse(task, "seed: 5").seed, parse(task, "seed: 5").batch_size) == (5, 7)
    assert parse(task, "batch_size: null").batch_size == 256
    assert parse(task, "seed: 5", flags=["--seed=6"]).seed == 6
    assert parse("", "# nothing\n", f"{script.ALGORITHM}:\n") == parse()


def test_config_path_is_an_alias_and_flags_win_wherever_they_stand(script, tmp_path):
    (tmp_path / "a.yaml").write_text("env: a\nseed: 3")
    config = script.parse_config(["--seed", "4", "--config_path", str(tmp_path / "a.yaml")])
    assert (config.env, config.seed) == ("a", 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("million", ["1e6", "1_000_000", "1.0e+6", "'1000000'", "1000000.0"])
def test_files_as_people_save_them(parse, encoding, newline, million):
    text = newline.join([f"eval_freq: {million}", "policy_lr: 7e-4  # größer", "name: größe", "normalize: False", ""])
    config = parse(text.encode(encoding))
    assert (config.eval_freq, config.policy_lr, config.name, config.normalize) == (10**6, 0.0007, "größe", False)
    assert type(config.eval_freq) is int


@pytest.mark.parametrize("text", ["007", "no", "1e5", "2024-01-02", "1:30", "0.10", "None"])
def test_text_in_a_file_stays_text(parse, text):
    assert parse(f"name: {text}").name == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])) | st.sampled_from(["null", "~", "[a]", "a: b", "--x"]))
def test_any_text_survives_a_flag_and_a_saved_config(parse, text):
    config = parse(flags=[f"--name={text}"])
    assert config.name == text
    assert parse(yaml.safe_dump(dataclasses.asdict(config), allow_unicode=True)) == config


@model_free
def test_corls_idle_settings_pass_with_a_notice(parse, capsys):
    assert parse("buffer_size: 2000000\ncheckpoints_path: null\nload_model: ''") == parse()
    assert "buffer_size has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch_sise 3", "unknown setting batch_sise; did you mean batch_size?"),
        ("--max_time 3", "did you mean max_timesteps?"),
        ("--batch-size 3", "did you mean batch_size?"),
        ("--confg a.yaml", "did you mean config?"),
        ("--normalize flase", "normalize: must be true or false, not 'flase'"),
        ("--batch_size 2.7", "batch_size: must be a whole number"),
        ("--max_timesteps inf", "max_timesteps: must be a whole number"),
        ("--discount high", "discount: must be a number, not 'high'"),
        ("--discount 0,99", "discount: must be a number, not '0,99'"),
        ("--discount 1.5", "discount must be between 0 and 1"),
        ("--policy_lr nan", "policy_lr must be finite"),
        ("--policy_lr -1e-3", "policy_lr must be finite and above 0"),
        ("--eval_freq 0", "eval_freq must be at least 1"),
        ("--seed -1", "seed must be between"),
        ("--device gpu", "device must be auto, cpu, cuda or cuda:N"),
        ("--precision fp16", "precision must be auto, fp32 or bf16"),
        ("--existing overwrite", "existing must be auto, resume or restart"),
        ("--track", "--track: flags read --setting value"),
        ("--name --seed 1", "--name: flags read --setting value"),
        ("hopper.yaml", "hopper.yaml: flags read --setting value"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--dataset=", "nothing to train on"),
    ],
)
def test_refused_flags(parse, flags, cause):
    assert cause in refusal(parse, flags=flags.split())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sed: 1", "did you mean seed?"),
        ("cure_td3bc:\n  seed: 1", "did you mean cure_td3_bc?"),
        ("seed: [1, 2]", "seed: must be a single value"),
        ("seed: true", "seed: must be a whole number"),
        ("seed: 1\nseed: 2", "seed appears twice"),
        ("seed: 1\n  name: [", "line 2"),
        ("td3_bc:\n\tseed: 1", "line 2"),
        ("- seed", "must hold `setting: value` lines"),
        ("seed=1", "must hold `setting: value` lines"),
        ("td3_bc: 3", "the section td3_bc must hold"),
        (b"name: gr\xf6\xdfe", "position 8"),
    ],
)
def test_refused_files(parse, content, cause):
    assert cause in refusal(parse, content)


def test_every_number_has_a_range(script):
    numbers = {field.name for field in dataclasses.fields(script.Config) if field.type in (int, float)}
    assert numbers <= {key for _, _, keys in script.RANGES for key in keys.split()}


def test_help_shows_each_settings_comment(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit) as stop:
        script.parse_config(["-h"])
    shown = capsys.readouterr().out
    lines = [line for line in inspect.getsource(script.Config).splitlines() if " = " in line]
    assert stop.value.code == 0
    assert len(lines) == len(dataclasses.fields(script.Config))
    assert [line for line in lines if line.partition("  # ")[2] + " (default" not in shown] == []


def test_a_gpu_that_is_not_there(runner):
    device = f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"
    assert f"device {device} is not available" in runner.refuse(device=device)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "hoper-medium-v2", "env_package": "offline_tasks"}, "did you mean hopper-medium-v2?"),
        ({"env": "Mine-v0", "env_package": "no_such_package"}, "No module named 'no_such_package'"),
        ({"env": "CartPole-v1"}, "Discrete actions"),
        ({"env": "DictObservations-v0"}, "Dict observations"),
        ({"dataset": ""}, "Drift-v0 has no data: pass --dataset"),
    ],
)
def test_refused_tasks(runner, settings, cause):
    assert cause in runner.refuse(**settings)


@pytest.mark.parametrize("user", ["script", "collect"])
def test_an_env_package_in_the_current_folder(runner, tmp_path, monkeypatch, user):
    name = f"own_{user}_{runner.script.ALGORITHM}"
    (tmp_path / f"{name}.py").write_text(f"import gymnasium\ngymnasium.register('{name}-v0', 'toy_tasks:Drift')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    if user == "script":
        env = runner.script.make_envs(runner.config(env=f"{name}-v0", env_package=name))[0]
    else:
        env = collect.make_env(f"{name}-v0", name)
    assert env.spec.id == f"{name}-v0"
