"""Write a run's policy as ONNX, which runs without PyTorch, or as a .pt2 for this PyTorch.

    python tools/export.py runs/<run> --output policy.onnx
    python tools/export.py runs/<run> --step 60000 --output policy.onnx

Without --step it takes the run's latest checkpoint, so the run need not have finished. A run's
policies and its copy of its script are programs: export only runs that you trust.
"""

import io
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from support import ranking
from support.behaviour import MOST_UNUSUAL, Behaviour
from support.common import (
    blame,
    check_output,
    new_file,
    new_parser,
    positive,
    run_command,
    user_path,
)
from support.opened import OpenRun
from support.policies import Exported
from support.runs import kept_policies

INPUTS, OUTPUTS = ["observations", "memory"], ["actions", "next_memory"]
IR_VERSION, OPSET = 9, 18  # which onnxruntime has read since 1.17


class Guarded(torch.nn.Module):
    """The policy's outputs, and whether each entry of a reading lies within the data's range."""

    def __init__(self, policy: Exported, limits: Any) -> None:
        super().__init__()
        self.policy = policy.module
        self.low, self.high = map(torch.nn.Buffer, torch.as_tensor(limits, dtype=torch.float32))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.policy(*inputs)
        in_range = ((self.low <= inputs[0]) & (inputs[0] <= self.high)).all(1)  # as NaN is not
        return *(outputs if inputs[1:] else [outputs]), in_range


def choose_policy(opened: OpenRun, step: int | None) -> tuple[Exported, Any, int]:
    """As an exported program, as what that must agree with, and its step."""
    folder = opened.run.folder
    kept = kept_policies(folder)
    if step not in kept and (folder / "checkpoint.pt").exists() and step in (None, opened.step):
        size = len(opened.policy.state_scaler.center)
        return Exported(opened.script.export(opened.policy, size, "")), opened.policy, opened.step
    if (step := step or max(kept, default=0)) not in kept:
        steps = ", ".join(map(str, kept)) or "none"
        wanted = f"policy of step {step}" if step else "policy"
        raise ValueError(f"it has no {wanted}; it has kept {steps}")
    policy = Exported(kept[step].read_bytes())
    return policy, policy.module, step


def write_onnx(policy: Exported, path: Path, metadata: dict[str, str], limits: Any) -> Any:
    """Returns a function that runs the written file."""
    import onnxruntime

    program: Any = policy.program
    example = program.example_inputs[0]
    if limits:
        shapes = {"inputs": tuple({0: torch.export.Dim.DYNAMIC} for _ in example)}
        program = torch.export.export(Guarded(policy, limits), example, dynamic_shapes=shapes)
    outputs = OUTPUTS[: len(example)] + (["in_range"] if limits else [])
    names: Any = {"input_names": INPUTS[: len(example)], "output_names": outputs}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)
    for value in (*program.model.graph.inputs, *program.model.graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    for part in (program.model.graph, *program.model.graph):
        part.metadata_props.clear()  # which hold paths and source lines
    program.model.metadata_props.update(metadata)
    program.model.ir_version = IR_VERSION
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path)
    return lambda *inputs: session.run(
        OUTPUTS[: len(inputs)], {k: x.numpy() for k, x in zip(INPUTS, inputs, strict=False)}
    )


def write_pt2(policy: Exported, path: Path, columns: str) -> Any:
    archive = io.BytesIO()  # on a full disk, PyTorch's own writer aborts
    torch.export.save(policy.program, archive, extra_files={"columns.json": columns})
    path.write_bytes(archive.getvalue())
    return Exported(path.read_bytes()).module


def largest_difference(written: Any, original: Any, policy: Exported) -> float:
    """Over batches of inputs like the data's. An action counts as a share of its range."""
    generator = torch.Generator().manual_seed(0)
    center, radius = policy.scaler("state")
    units = [2 * policy.scaler("action")[1].clamp(min=1e-30), 1]
    differences = []
    for rows in 1, 3, 500:
        inputs = [center + radius * torch.randn(rows, len(center), generator=generator)]
        if policy.memory_size:
            inputs.append(2 * torch.rand(rows, policy.memory_size, generator=generator) - 1)
        outputs = [policy_outputs(function(*inputs)) for function in (written, original)]
        for ours, theirs, unit in zip(*outputs, units, strict=False):
            beyond_rounding = (ours - theirs).abs() - 2e-7 * theirs.abs()
            differences.append((beyond_rounding.clamp(min=0) / unit).max())
    return float(np.max(differences))


def policy_outputs(outputs: Any) -> list[torch.Tensor]:
    several = isinstance(outputs, list | tuple)
    return [torch.as_tensor(x).detach() for x in (outputs if several else [outputs])]


def compare_with_data(policy: Exported, opened: OpenRun) -> tuple[Any, str]:
    """The least and the greatest of each reading, if they are known; and a line for the user."""
    limits = opened.run.result.get("observation_range")
    try:
        if not (opened.dataset or opened.settings["dataset"]):
            raise ValueError("it would have to load the task's own; pass that file as --dataset")
        data = opened.data
    except (ValueError, SystemExit) as error:
        if opened.dataset:
            raise
        guard = "" if limits else " So the file has no `in_range` output."
        return limits, f"note: the policy was not compared with its data: {error}.{guard}"
    limits = [x.tolist() for x in data.observations.aminmax(dim=0)]
    torch.manual_seed(0)
    sample = ranking.draw_sample(data, 50_000)
    actions = ranking.policy_actions(policy, sample)[0]
    unusual = Behaviour(sample).unusual(actions)
    finding = f"in {unusual:.0%} of the data's states, its action is unlike the logged ones"
    if unusual > MOST_UNUSUAL:
        return limits, f"warning: this policy lies far from its data: {finding}. See tools/rank.py"
    return limits, f"It stays near its data: {finding}."


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("run", type=user_path, help="a run's folder")
    add("--step", type=positive, help="of a kept policy (default: the latest)")
    add("--dataset", type=user_path, help="the run's data, if the file has moved")
    add("--output", type=Path, required=True, help="an .onnx or .pt2 file to write")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args(argv)
    output = check_output(parser, args)
    if output.suffix not in (".onnx", ".pt2"):
        parser.error("--output must end in .onnx or .pt2")

    with blame(f"run {args.run}"):
        opened = OpenRun(args.run, dataset=args.dataset)
        policy, original, step = choose_policy(opened, args.step)
        limits, finding = compare_with_data(policy, opened)
    columns = opened.run.result.get("columns") or ""
    names = json.loads(columns or "{}")
    with blame(f"cannot write {output}", extra="onnx"), new_file(output, args.overwrite) as partial:
        if output.suffix == ".onnx":
            plain = [{"column": name} for name in names.get("observations", [])]
            facts = {"inputs": plain, "observation_range": limits} | names
            metadata = {key: json.dumps(value) for key, value in facts.items() if value}
            written = write_onnx(policy, partial, metadata, limits)
        else:
            written = write_pt2(policy, partial, columns)
        if not (difference := largest_difference(written, original, policy)) <= 1e-4:
            raise ValueError(
                f"its actions differ from the policy's by {difference:.2g} of their range"
            )

    print(f"Wrote {output}: the policy of step {step:,}, checked against the original.")
    for key, what in ("observations", "state"), ("actions", "action"):
        size = len(policy.scaler(what)[0])
        print(f"  {key} [batch, {size}] {', '.join(names.get(key, []))}".rstrip())
    if policy.memory_size:
        print(f"  memory [batch, {policy.memory_size}]: zeros at first, and then next_memory")
    if limits and output.suffix == ".onnx":
        print("  in_range [batch]: false for a reading that is not finite, or beyond the data's")
    print(finding, file=sys.stderr if finding.startswith("warning") else sys.stdout)


if __name__ == "__main__":
    run_command(main)
