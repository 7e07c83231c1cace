"""The compiled update and its CUDA graph do what the plain one does."""

import copy
import re
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from helpers import (
    SCRIPTS,
    assert_same_run,
    checkpoint,
    everything_on,
    harness,
    having,
    make_agent,
    model_based,
    needs_gpu,
    quick_for_one,
    random_arrays,
    result,
    untimed_metrics,
)
from torch._dynamo.utils import counters
from torch._inductor import codecache, cpp_builder


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def extras(script):
    """Settings that switch on the parts of the update that are off by default."""
    settings = having(script, critic_layer_norm=True, bootstrap=True, bootstrap_resample_freq=5)
    settings |= having(script, model_layer_norm=True, penalty_context="noisy")
    settings |= having(script, healthy_low=[], healthy_high=[])  # so that the model learns the ends
    if script.ALGORITHM.endswith("cql"):
        settings |= {"cql_lagrange": True, "cql_max_target_backup": True, "backup_entropy": True}
    return settings


@quick_for_one
def test_the_update_is_one_graph(script, extras):
    eager = make_agent(script, random_arrays(), **extras)
    traced, graphs = copy.deepcopy(eager), []
    update = torch.compile(
        traced.update, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    for _ in range(2):
        draws = eager.draw()
        expected = eager.update(*draws, **everything_on(eager))
        torch.testing.assert_close(update(*draws, **everything_on(eager)), expected)
    assert len(graphs) == 1


def to_meta(*holders):
    """The meta device holds no values, so a read fails, and so does a tensor left on the CPU."""
    for holder in holders:
        vars(holder).update(
            {key: value.to("meta") for key, value in vars(holder).items() if torch.is_tensor(value)}
        )


def test_the_update_never_reads_back_to_the_host(script, extras):
    agent = make_agent(script, random_arrays(), **extras).to("meta")
    to_meta(agent.data, getattr(agent, "bootstrap", agent.data))
    agent.device = "meta"
    logged = agent.update(*agent.draw(), **everything_on(agent))
    assert {(value.device.type, value.ndim) for value in logged.values()} == {("meta", 0)}


@model_based
def test_the_fits_and_the_rollouts_steps_work_in_place_and_never_read_back(script, extras):
    agent = make_agent(script, random_arrays(), **extras)
    fit = script.Fit(agent.config, agent.data, agent.model)
    rollouts = script.Rollouts(agent, torch.tensor([[-9.0] * 5, [9.0] * 5]))

    def addresses():
        tensors = {key: value for key, value in vars(rollouts).items() if torch.is_tensor(value)}
        return {key: value.data_ptr() for key, value in (fit.state_dict() | tensors).items()}

    before = addresses()
    fit.step(fit.rows)
    fit.end_pass()
    rollouts.generate(lambda: rollouts.step(*rollouts.draw()))
    assert addresses() == before
    to_meta(agent.to("meta").data, fit.to("meta"), rollouts)
    fit.step(fit.rows)
    assert {value.device.type for value in rollouts.step(*rollouts.draw()).values()} == {"meta"}


def test_the_update_changes_state_only_in_place(script):
    """A CUDA graph replays fixed addresses, through updates and restores alike."""
    agent = make_agent(script, random_arrays())
    addresses = {key: value.data_ptr() for key, value in agent.state_dict().items()}
    before = copy.deepcopy(agent.state_dict())
    agent.update(*agent.draw(), **everything_on(agent))
    agent.load_state_dict(before)
    assert {key: value.data_ptr() for key, value in agent.state_dict().items()} == addresses


@harness
def test_a_cuda_graph_makes_one_update_a_call(script, monkeypatch):
    """With CUDA's calls mocked: three calls run, and the rest replay one recording."""
    events = []

    @contextmanager
    def recording(graph, stream):
        yield
        events[-1] = "recorded"

    graph = mock.Mock(replay=lambda: events.append("replayed"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", recording)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    calls = script.cuda_graph(lambda: events.append("ran") or {"calls": len(events)})
    assert [next(calls)["calls"] for _ in range(5)] == [1, 2, 3, 4, 4]
    assert events == ["ran"] * 3 + ["recorded"] + ["replayed"] * 2


@harness
def test_without_a_compiler_it_says_so_and_runs_uncompiled(runner, monkeypatch, capsys, tmp_path):
    plain = runner.train(checkpoints_path=tmp_path / "plain")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_same_run(runner.train(compile=True), plain)
    assert capsys.readouterr().err.count("no C++ compiler") == 1


@pytest.mark.slow
def test_compiled_equals_eager_and_a_new_seed_compiles_nothing(runner, tmp_path, extras):
    eager = runner.train(
        checkpoints_path=tmp_path / "eager", **extras, **having(runner.script, model_cache=tmp_path)
    )
    counters.clear()
    compiled = runner.train(compile=True, keep_policies=3, **extras)
    graphs = counters["stats"]["unique_graphs"]
    # With and without the update's delayed part; or the fit, the rollouts and the update.
    assert 1 <= graphs <= 3
    torch.testing.assert_close(
        checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=1e-4, rtol=1e-3
    )
    logs = untimed_metrics(compiled), untimed_metrics(eager)
    torch.testing.assert_close(*logs, atol=1e-4, rtol=1e-3)
    runner.train(compile=True, seed=1, **extras)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "changes"),
    [*((name, {}) for name in SCRIPTS), ("td3_bc", {"critic_layer_norm": True})],
    indirect=["script"],
)
def test_compiled_gradients_are_the_eager_ones_in_bf16_at_full_width(runner, tmp_path, changes):
    """Small layers get other kernels. GCC 12 and 13 get the last case wrong without -fno-dse."""
    settings = {"precision": "bf16", "hidden_dim": 256, "batch_size": 256} | changes
    settings |= {"max_timesteps": 2} | having(
        runner.script, model_hidden_dim=200, gru_dim=128, context_dim=16
    )
    eager = checkpoint(runner.train(checkpoints_path=tmp_path / "eager", **settings))["agent"]
    compiled = checkpoint(runner.train(compile=True, **settings))["agent"]
    gradients = [key for key in eager if "adam.means" in key]  # Adam's first averages
    assert len(gradients) >= 12
    for key in gradients:
        assert (compiled[key] - eager[key]).norm() <= 0.2 * eager[key].norm() + 1e-6, key


@pytest.fixture
def compiler_flags(runner, monkeypatch):
    """Gives those that a run adds, or none if it does not compile."""

    def compile_by_noting_the_flags(function, options, **_):
        with torch._inductor.config.patch(options):
            flags.extend(cpp_builder.CppOptions().get_cflags())
        return function

    def train(**settings):
        flags.clear()
        runner.train(existing="restart", **settings)
        return " ".join(flag for flag in flags if "contract" in flag)

    flags = []
    monkeypatch.setattr(torch, "compile", compile_by_noting_the_flags)
    monkeypatch.setattr(runner.script, "replayed", lambda compiled: compiled)
    return train


@pytest.mark.parametrize("gcc", [True, False])
@harness
def test_only_gcc_gets_the_flags_that_are_its_own(compiler_flags, monkeypatch, gcc):
    monkeypatch.setattr(cpp_builder, "is_gcc", lambda: gcc)
    flags = compiler_flags(compile=True)
    assert ("-fno-dse" in flags) == ("optimize(0)" in flags) == gcc


@harness
def test_the_unoptimised_function_is_one_that_pytorch_writes(compiler_flags, monkeypatch):
    """Under another name, the flag would do nothing and say nothing."""
    monkeypatch.setattr(cpp_builder, "is_gcc", lambda: True)
    name = re.search(r"-D(\w+)=__attribute__", compiler_flags(compile=True))[1]
    assert f" {name}(" in codecache.CppWrapperCodeCache.extra_parse_arg


@harness
def test_unlike_processors_share_no_compiled_code(compiler_flags, monkeypatch):
    def flags_on(**changes):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features | changes)
        return compiler_flags(compile=True)

    features = {"avx2": True, "avx512_f": False, "num_logical_cores": 2}
    assert flags_on() == flags_on(num_logical_cores=64) != flags_on(avx512_f=True)


@harness
def test_fp32_products_stay_exact_whatever_the_processor(script, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    left, right = torch.randn(2, 5, 256, 256)
    with ExitStack() as cleanup:
        script.tune_cpu(cleanup)
        product = left @ right
    torch.testing.assert_close(product.double(), left.double() @ right.double(), atol=2e-4, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@harness
def test_by_default_only_a_long_run_compiles(runner, compiler_flags, monkeypatch):
    monkeypatch.setattr(runner.script, "COMPILE_FROM", 10)
    del runner.settings["compile"]
    assert compiler_flags(max_timesteps=10)
    assert not compiler_flags(max_timesteps=9)


@quick_for_one
def test_other_numbers_and_another_length_of_data_give_the_same_graph(script, monkeypatch):
    def graph(rows, **settings):
        torch.compiler.reset()
        agent = make_agent(script, random_arrays(rows), **settings)
        script.compile_whole(agent.update, agent)(*agent.draw(), **everything_on(agent))
        return graphs.pop()

    def note(module, inputs, options):
        nodes = module.graph.find_nodes(op="placeholder")
        shapes = [str(getattr(node.meta["example_value"], "shape", "")) for node in nodes]
        graphs.append((module.code, shapes))
        return module

    graphs = []
    monkeypatch.setattr(torch._inductor, "compile", note)
    others = having(script, discount=0.9, qf_lr=0.01, alpha=3, cql_alpha=2, penalty_coef=3)
    others |= having(script, max_alpha=7, cure_level=2)
    assert graph(211) == graph(307, **others)


@harness
@pytest.mark.parametrize("cause", ["driver", "card", None])
def test_a_gpu_that_is_present_and_unusable_stops_the_run(runner, monkeypatch, cause):
    too_old = RuntimeError("The NVIDIA driver on your system is too old")
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "init", mock.Mock(side_effect=[too_old] * (cause == "driver") or None)
    )
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7 if cause else 9, 0))
    if cause:
        message = runner.refuse(device="auto")
        assert "CUDA 12.6" in message
        assert {"driver": "too old", "card": "sm_70, and this build starts at sm_75"}[
            cause
        ] in message
    else:
        assert runner.script.choose_device(runner.config(device="auto")).type == "cuda"


@needs_gpu
@pytest.mark.gpu
@pytest.mark.slow
def test_graph_replay_equals_eager(runner, tmp_path, extras):
    """Equal weights need fresh rows and noise in each replay, and a bootstrap redraw that the graph
    sees."""
    settings = extras | {"device": "cuda"}
    eager = runner.train(
        checkpoints_path=tmp_path / "eager",
        **settings,
        **having(runner.script, model_cache=tmp_path),
    )
    replayed = runner.train(compile=True, **settings)
    torch.testing.assert_close(
        checkpoint(replayed)["agent"], checkpoint(eager)["agent"], atol=1e-4, rtol=1e-3
    )


@needs_gpu
@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_run_continues_on_a_gpu_and_on_a_cpu(runner):
    settings = {"device": "cuda", "compile": True, "precision": "auto"} | having(
        runner.script, policy_lr_decay=False
    )
    whole, half = runner.train(max_timesteps=24, **settings), runner.train(**settings)
    continued = runner.train(load_model=half, **settings)
    torch.testing.assert_close(
        checkpoint(continued)["agent"], checkpoint(whole)["agent"], atol=1e-4, rtol=1e-3
    )
    assert result(runner.train(load_model=half))["steps"] == 24
