"""A stand-in for CUDA graphs on any device: record a function's operators once, and run those same operators again.

As in a graph, Python numbers and branches are frozen, every tensor keeps its memory, and a read by the host is an
error. So a run whose replays equal its eager steps, while rates, scales and batches change, is safe to capture.
"""

import contextlib
import functools
import inspect

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from boxwright.utils.training import graphs

aten = torch.ops.aten
# Each reads a value back, has a shape that depends on values, or copies from the host.
FORBIDDEN = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.lift_fresh}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CAPTURE_SIGNATURE = inspect.signature(torch.cuda.graph)


class Tape(TorchDispatchMode):
    replays = 0  # of all tapes

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        name, keywords = operator.overloadpacket, keywords or {}
        is_masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if name in FORBIDDEN or is_masked:
            raise RuntimeError(f"{operator} cannot be captured")
        result = operator(*arguments, **keywords)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, frozen(arguments), frozen(keywords), tree_leaves(frozen(result))))
        return result

    def replay(self):
        """Other modes see nothing of it, as the host starts none of a graph's kernels."""
        Tape.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for operator, arguments, keywords, outputs in self.calls:
                for output, value in zip(outputs, tree_leaves(operator(*arguments, **keywords)), strict=True):
                    if output is not None and output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def frozen(values):
    """The same memory, whatever later becomes of the tensor objects."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, values)


@contextlib.contextmanager
def capture(*arguments, **keywords):
    with CAPTURE_SIGNATURE.bind(*arguments, **keywords).arguments["cuda_graph"]:
        yield


def operators_started(step):
    """The operators and replays that the host starts in a second call of a function. Views start nothing."""

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            self.count += not operator.is_view
            return operator(*arguments, **keywords or {})

    step()
    replays = Tape.replays
    with Counter() as counter:
        step()
    return counter.count + Tape.replays - replays


def install(patch=setattr):
    """Put tapes where CUDA graphs go, so that `--graphs on` works on a CPU."""
    patch(graphs, "DEVICE_TYPES", {"cpu"})
    patch(torch.cuda, "CUDAGraph", Tape)
    patch(torch.cuda, "graph", capture)
    patch(torch.cuda, "graph_pool_handle", lambda: None)
    # A tape sees operators only, and not the kernels that Inductor would generate.
    patch(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
