"""What all blocks share: a base class, chains and activations by name."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leakyrelu": nn.LeakyReLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


def activation(name: str) -> nn.Module:
    """A key of ACTIVATIONS, which may be followed by its parameter: 'leakyrelu 0.1'."""
    key, *parameters = name.split()
    return ACTIVATIONS[key](*map(float, parameters))


def chain(modules: Iterable[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*modules)


class Block(nn.Module):
    """A module that the type checker knows to return a tensor."""

    __call__: Callable[..., Tensor]
