"""A CUDA graph's rules on a CPU, in the place of torch.cuda.CUDAGraph and torch.cuda.graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
NEED_THE_HOST = aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        for op, args, kwargs, outputs in self.calls:
            for old, new in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Record(TorchDispatchMode):
    def __init__(self, graph, stream):
        super().__init__()
        self.graph, self.undo = graph, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in NEED_THE_HOST, op
        kwargs, reshapes = kwargs or {}, torch.Tag.inplace_view in op.tags
        if op._schema.is_mutable and not reshapes:
            self.undo.append((args[0].detach(), args[0].clone()))
        out = op(*args, **kwargs)
        if not (op.is_view or reshapes):
            args, kwargs, kept = tree_map_only(
                torch.Tensor, torch.Tensor.detach, (args, kwargs, out)
            )
            self.graph.calls.append((op, args, kwargs, tree_leaves(kept)))
        return out

    def __enter__(self):
        self.rng = torch.get_rng_state()
        return super().__enter__()

    def __exit__(self, *error):  # a recording runs nothing
        super().__exit__(*error)
        torch.set_rng_state(self.rng)
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)
