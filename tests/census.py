"""Counting on the CPU what costs a GPU time: operators, and reads of the device's values by the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

# Their results, or the shapes of their results, depend on values.
READS = {"_local_scalar_dense", "nonzero", "masked_select", "unique_dim", "_unique2", "equal", "is_nonzero"}


class Census(TorchDispatchMode):
    """Whatever is computed from the given tensors would be on the device. Views launch nothing, and are not counted."""

    def __init__(self, tensors):
        super().__init__()
        self.on_device = WeakTensorKeyDictionary(dict.fromkeys(tensors))
        self.operators, self.reads = 0, []

    def __enter__(self):
        def tolist(tensor):  # which passes no dispatcher
            self.reads += ["tolist"] * (tensor in self.on_device)
            return self.tolist(tensor)

        self.tolist, torch.Tensor.tolist = torch.Tensor.tolist, tolist
        return super().__enter__()

    def __exit__(self, *error):
        del torch.Tensor.tolist
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if any(tensor in self.on_device for tensor in tensors_in(arguments)):
            self.on_device.update(dict.fromkeys(tensors_in(result)))
            name = operator.overloadpacket.__name__
            masks = [index for index in tensors_in(arguments[1:2]) if index.dtype == torch.bool and "index" in name]
            self.operators += not operator.is_view
            self.reads += [name] * (name in READS or any(mask in self.on_device for mask in masks))
        return result


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
