"""Flags and layered configs."""

import dataclasses
import inspect
import math
import re
import sys
from functools import partial

import collect
import pyrallis
import pytest
import torch
import yaml
from helpers import edited_copy, harness, model_free, refusal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


@pytest.fixture
def parse(script, tmp_path):
    """Parse config files with the given contents, then the given flags."""

    def parse(*files, flags=()):
        argv = []
        for number, content in enumerate(files):
            (path := tmp_path / f"{number}.yaml").write_bytes(
                content.encode() if isinstance(content, str) else content
            )
            argv += ["--config", str(path)]
        return script.parse_config([*argv, "--dataset", "unused.hdf5", *flags])

    return parse


def saved(config):
    return yaml.safe_dump(pyrallis.encode(config), allow_unicode=True)


def test_layers(script, parse):
    sections = "".join(
        f"{name}:\n  seed: {2 + i}\n" for i, name in reversed(list(enumerate(script.SECTIONS)))
    )
    other = "moba" if script.ALGORITHM == "mopo" else "mopo"
    task = sections + f"seed: 1\nbatch_size: 7\n{other}:\n  seed: 99\n  not_a_setting_here: 1\n"
    assert parse("seed: 1").seed == 1
    assert (parse(task).seed, parse(task).batch_size) == (1 + len(script.SECTIONS), 7)
    assert parse(f"{script.SECTIONS[0]}:\n  seed: 2\nseed: 1").seed == 2
    assert (parse(task, "seed: 5").seed, parse(task, "seed: 5").batch_size) == (5, 7)
    assert parse(task, "batch_size: null").batch_size == 256
    assert parse(task, "seed: 5", flags=["--seed=6"]).seed == 6
    assert parse("", "# nothing\n", f"{script.ALGORITHM}:\n") == parse()


@harness
def test_config_path_is_an_alias_and_flags_win_wherever_they_stand(script, tmp_path):
    (tmp_path / "a.yaml").write_text("env: a\nseed: 3")
    config = script.parse_config(["--seed", "4", "--config_path", str(tmp_path / "a.yaml")])
    assert (config.env, config.seed) == ("a", 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("million", ["1e6", "1_000_000", "1.0e+6", "'1000000'", "1000000.0"])
@harness
def test_files_as_people_save_them(parse, encoding, newline, million):
    text = newline.join(
        [
            f"eval_freq: {million}",
            "policy_lr: 7e-4  # größer",
            "name: größe",
            "normalize: False",
            "",
        ]
    )
    config = parse(text.encode(encoding))
    assert (config.eval_freq, config.policy_lr, config.name, config.normalize) == (
        10**6,
        0.0007,
        "größe",
        False,
    )
    assert type(config.eval_freq) is int


@pytest.mark.parametrize("text", ["007", "no", "1e5", "2024-01-02", "1:30", "0.10", "None"])
@harness
def test_text_in_a_file_stays_text(parse, text):
    assert parse(f"name: {text}").name == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]))
    | st.sampled_from(["null", "~", "[a]", "a: b", "--x", "1e5"])
)
@harness
def test_any_text_survives_a_flag_and_a_saved_config(script, parse, text):
    config = parse(flags=[f"--name={text}"])
    assert config.name == text
    assert parse(saved(config)) == config


@model_free
def test_corls_idle_settings_pass(parse):
    assert parse("buffer_size: 2000000\ncheckpoints_path: null\nload_model: ''") == parse()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch_sise 3", "unknown setting batch_sise; did you mean batch_size?"),
        ("--max_time 3", "did you mean max_timesteps?"),
        ("--batch-size 3", "did you mean batch_size?"),
        ("--confg a.yaml", "did you mean config?"),
        ("--normalize flase", "normalize: 'flase' is no bool"),
        ("--batch_size 2.7", "batch_size: '2.7' is no int"),
        ("--max_timesteps inf", "max_timesteps: cannot convert float infinity"),
        ("--discount high", "discount: could not convert string to float: 'high'"),
        ("--discount 0,99", "discount: could not convert string to float: '0,99'"),
        ("--discount 1.5", "discount must be between 0 and 1"),
        ("--policy_lr nan", "policy_lr: 'nan' is no float"),
        ("--policy_lr -1e-3", "policy_lr must be finite and at least 0"),
        ("--eval_freq 0", "eval_freq must be finite and at least 1"),
        ("--seed -1", "seed must be between"),
        ("--precision fp16", "precision must be auto, fp32 or bf16"),
        ("--existing overwrite", "existing must be resume or restart"),
        ("--track", "--track: flags read --setting value"),
        ("--name --seed 1", "--name: flags read --setting value"),
        ("hopper.yaml", "hopper.yaml: flags read --setting value"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--dataset=", "nothing to train on"),
    ],
)
@harness
def test_refused_flags(parse, flags, cause):
    assert cause in refusal(parse, flags=flags.split())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sed: 1", "did you mean seed?"),
        ("cure_td3bc:\n  seed: 1", "did you mean cure_td3_bc?"),
        ("training:\n  seed: 1", "unknown setting training"),
        ("mopo:\n  seed: 1\nmoba:", "nothing for td3_bc"),
        ("env_kwargs: {g: 2}", "env_kwargs has no effect without env"),
        ("seed: [1, 2]", "seed: could not convert"),
        ("seed: true", "seed: could not convert"),
        ("name: [a]", "name: must be a single value"),
        ("env: a\nenv_kwargs: &a {b: *a}", "env_kwargs: maximum recursion"),
        ("env_kwargs: {a: &a [1], b: [" + "*a, " * 21 + "]}", "over 20 aliases"),
        ("seed: 1\nseed: 2", "seed appears twice"),
        ("seed: 1\n  name: [", "line 2"),
        ("td3_bc:\n\tseed: 1", "line 2"),
        ("- seed", "must hold `setting: value`"),
        ("seed=1", "must hold `setting: value`"),
        ("td3_bc: 3", "its sections must hold"),
        (b"name: gr\xf6\xdfe", "position 8"),
    ],
)
@harness
def test_refused_files(parse, content, cause):
    assert cause in refusal(parse, content)


def test_every_number_has_a_range(script, parse):
    for field in dataclasses.fields(script.Config):
        if field.type in (int, float):
            value = math.nan if field.type is float else -2
            assert field.name in refusal(parse, flags=[f"--{field.name}={value}"])


@harness
def test_the_annotation_decides(script, tmp_path):
    added = "    coef: float = 1\n    cap: float | None = None\n"
    added += "    widths: tuple[int, ...] = (1,)\n    seed: int"
    mine = edited_copy(script, tmp_path, ("    seed: int", added))
    config = mine.parse_config(["--env=a", "--coef=0.5", "--cap=1e-3", "--widths=[3, 4]"])
    assert (config.coef, config.cap, config.widths) == (0.5, 0.001, (3, 4))
    default, given = mine.parse_config(["--env=a"]), mine.parse_config(["--env=a", "--coef=1"])
    assert mine.identify(default) == mine.identify(given)
    (tmp_path / "saved.yaml").write_text(saved(config))
    assert mine.parse_config(["--config", str(tmp_path / "saved.yaml")]) == config


@harness
def test_one_file_serves_a_copy_and_its_baseline(script, parse, tmp_path):
    mine = edited_copy(
        script, tmp_path, ("    seed: int", "    coef: float = 1\n    seed: int"), name="td3_bc_v2"
    )
    assert parse("td3_bc:\n  tau: 0.5\ntd3_bc_v2:\n  coef: 3\n  seed: 4").seed == 0
    config = mine.parse_config(["--env=a", "--config", str(tmp_path / "0.yaml")])
    assert (config.tau, config.coef, config.seed) == (0.5, 3, 4)
    assert "unknown setting td3_bc_v3" in refusal(parse, "seed: 1\ntd3_bc_v3:\n  coef: 3")


@pytest.mark.parametrize("text", ["-.5,010,inf", "[-0.5, 1e1, .inf]", "-5e-1 10 inf"])
@harness
def test_lists_as_people_type_them(parse, text):
    assert parse(flags=["--action_low", text]).action_low == [-0.5, 10, math.inf]
    assert parse(f"action_low: {text}").action_low == [-0.5, 10, math.inf]


@harness
def test_env_kwargs_keep_their_types(script, parse):
    expected = {"g": 0.001, "name": "007", "size": [1, 2], "fast": True}
    config = parse("env: a\nenv_kwargs:\n  g: 1e-3\n  name: '007'\n  size: [1, 2]\n  fast: true")
    assert config.env_kwargs == expected
    assert parse(saved(config)) == config


@pytest.mark.parametrize(
    ("script", "switch", "setting"),
    [
        ("td3_bc", "bootstrap: false", "bootstrap_resample_freq: 7"),
        ("td3_bc", "policy_noise: 0", "noise_clip: 7"),
        ("cql", "cql_lagrange: false", "cql_target_action_gap: 7"),
        ("cure_td3_bc", "use_cure: false", "max_alpha: 7"),
        ("cure_td3_bc", "cure_constant_alpha: 2", "max_alpha: 7"),
        ("cure_td3_bc", "leash: 1", "cure_alpha_lr: 7"),
        ("cure_td3_bc", "leash: 0", "n_step: 7"),
        ("cure_cql", "leash: 1", "backup_entropy: true"),
        ("mopo", "leash: 0", "poor_episode_weight: 1"),
        ("cure_cql", "cure_threshold: false", "cure_quantile: 0.7"),
        ("cure_cql", "cure_stability: anchor", "cure_target_penalty: 7"),
        ("cure_cql", "cure_stability: lagrangian", "cql_alpha: 7"),
        ("moba", "penalty_context: random", "context_noise: 7"),
        ("moba", "gru_dim: 0", "window_length: 7"),
        ("moba", "penalty: fixed", "fix_omega: true"),
    ],
    indirect=["script"],
)
def test_a_setting_that_a_switch_leaves_idle_is_refused_or_else_overridden(parse, switch, setting):
    if switch.startswith(("cure_threshold", "cure_stability")):  # of the paper's form
        parse = partial(parse, "leash: 0")
    if switch.startswith("penalty_context"):
        parse = partial(parse, "gru_dim: 8")
    expected = f"{setting.split(':')[0]} has no effect while {switch.split(':')[0]} is"
    assert expected in refusal(parse, f"{switch}\n{setting}")
    assert expected in refusal(parse, switch, setting)
    assert parse(setting, flags=["--" + switch.replace(": ", "=")]) == parse(switch)


def test_help_shows_each_settings_comment(script, capsys):
    with pytest.raises(SystemExit) as stop:
        script.parse_config(["-h"])
    shown = capsys.readouterr().out
    lines = re.findall(r"^    \w+: .*", inspect.getsource(script.Config), re.MULTILINE)
    assert stop.value.code == 0
    assert len(lines) == len(dataclasses.fields(script.Config))
    assert [line for line in lines if line.partition("  # ")[2] not in shown] == []
    assert re.search(r"--seed 0 +seeds the weights", shown)


@harness
def test_a_gpu_that_is_not_there(runner):
    device = f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"
    assert f"cannot use device {device}" in runner.refuse(device=device)
    assert "cannot use device gpu" in runner.refuse(device="gpu")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"env": "hoper-medium-v2", "env_package": "offline_tasks"},
            "did you mean hopper-medium-v2?",
        ),
        ({"env": "Mine-v0", "env_package": "no_such_package"}, "No module named 'no_such_package'"),
        ({"env": "CartPole-v1"}, "Discrete actions"),
        ({"env": "DictObservations-v0"}, "Dict observations"),
        ({"dataset": ""}, "the env has no data: pass --dataset"),
    ],
)
@harness
def test_refused_tasks(runner, settings, cause):
    assert cause in runner.refuse(**settings)


@pytest.mark.parametrize("user", ["script", "collect"])
@pytest.mark.parametrize("prefixed", [False, True])
@harness
def test_an_env_package_in_the_current_folder(runner, tmp_path, monkeypatch, user, prefixed):
    name = f"own_{user}_{prefixed}"
    settings = {
        "env": f"{name}:" * prefixed + f"{name}-v0",
        "env_package": "none" if prefixed else name,
    }
    (tmp_path / f"{name}.py").write_text(
        f"import gymnasium\ngymnasium.register('{name}-v0', 'toy_tasks:Drift', max_episode_steps=5)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    if user == "script":
        env = runner.script.make_env(runner.config(**settings))
    else:
        env = collect.make_env(*settings.values())
    assert env.spec.id == f"{name}-v0"
