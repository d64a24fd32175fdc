"""Counting on the CPU what costs a GPU time: operators, and reads of the device's values by the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

# Their results, or the shapes of their results, depend on values.
READS = {"_local_scalar_dense", "nonzero", "masked_select", "unique_dim", "_unique2", "equal", "is_nonzero", "nms"}
# These copy to the host, and on a CPU they pass no dispatcher.
COPIES = ("tolist", "cpu", "numpy")


class Census(TorchDispatchMode):
    """Whatever is computed from the given tensors would be on the device. Views launch nothing, and are not counted."""

    def __init__(self, tensors):
        super().__init__()
        self.on_device = WeakTensorKeyDictionary(dict.fromkeys(tensors))
        self.operators, self.reads = 0, []

    def __enter__(self):
        for name in COPIES:
            setattr(torch.Tensor, name, self._counted(name, getattr(torch.Tensor, name)))
        return super().__enter__()

    def __exit__(self, *error):
        for name in COPIES:
            delattr(torch.Tensor, name)
        return super().__exit__(*error)

    def _counted(self, name, method):
        def copy_to_host(tensor, *arguments, **keywords):
            if tensor in self.on_device:
                self.reads.append(name)
                tensor = tensor.view_as(tensor)
                self.on_device.pop(tensor, None)
            return method(tensor, *arguments, **keywords)

        return copy_to_host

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
