"""The optimizers and their parameter groups."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .recipe import Rates, Recipe

# Of x, x^3 and x^5. Each is the minimax fit to 1 on the range that the one before leaves, so together they take every
# singular value from 0.01 to 1 into 0.72 to 1.28.
_QUINTICS = (8.0179, -22.9434, 16.6130), (3.6279, -2.6894, 0.5246), (2.6665, -1.9655, 0.4445)


class Optimizer:
    """Biases, kernels and norm weights are three groups, and only kernels decay. Muon takes the hidden kernels."""

    def __init__(self, model: nn.Module, recipe: Recipe, outer_kernels: Sequence[Tensor]) -> None:
        self.weight_decay, name = recipe.weight_decay, recipe.hyp.optimizer
        outer = set(map(id, outer_kernels))
        roles: dict[str, list[Tensor]] = {"biases": [], "kernels": [], "norms": [], "hidden": []}
        for key, parameter in model.named_parameters():
            hidden = name == "Muon" and parameter.ndim > 1 and parameter.shape[1] > 1 and id(parameter) not in outer
            role = "kernels" if parameter.ndim > 1 else "biases" if key.endswith("bias") else "norms"
            if parameter.requires_grad:
                roles["hidden" if hidden else role].append(parameter)
        *groups, hidden_group = ({"params": parameters, "role": role} for role, parameters in roles.items())

        self.parts: list[torch.optim.Optimizer]
        if name == "SGD":
            self.parts = [torch.optim.SGD(groups, momentum=0.9, nesterov=True, foreach=True)]
        else:
            self.parts = [(torch.optim.Adam if name == "Adam" else torch.optim.AdamW)(groups, foreach=True)]
        if roles["hidden"]:
            self.parts.append(Muon([hidden_group]))
        self.parameters = [parameter for parameters in roles.values() for parameter in parameters]

    def step(self, rates: Rates) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rates.biases if group["role"] == "biases" else rates.weights
                group["weight_decay"] = self.weight_decay if group["role"] in ("kernels", "hidden") else 0.0
                group.update({"betas": (rates.momentum, 0.999)} if "betas" in group else {"momentum": rates.momentum})
            part.step()

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(saved)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, and scaled to the size of AdamW's updates so that both share one rate.

    torch's own takes matrices only, one at a time, and always in bf16, which most CPUs have to emulate.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": 0.9, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels = group["params"]
            for kernel in kernels:
                if not self.state[kernel]:
                    self.state[kernel]["velocity"] = torch.zeros_like(kernel)
            gradients = [kernel.grad for kernel in kernels]
            velocities = [self.state[kernel]["velocity"] for kernel in kernels]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            updates = torch._foreach_lerp(gradients, velocities, group["momentum"])
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])

            alike = defaultdict(list)
            for kernel, update in zip(kernels, updates, strict=True):
                matrix = update.permute(0, 2, 3, 1).flatten(1)  # a view, when channels are last
                alike[kernel.shape].append((kernel, matrix))
            for (outputs, inputs, rows, columns), pairs in alike.items():
                matrices = orthogonalise(torch.stack([update for _, update in pairs]))
                steps = matrices.reshape(-1, outputs, rows, columns, inputs).permute(0, 1, 4, 2, 3).unbind()
                torch._foreach_add_(
                    [kernel for kernel, _ in pairs], steps, alpha=-group["lr"] * 0.2 * max(matrices.shape[1:]) ** 0.5
                )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Nearly the closest orthogonal matrix to each of a (batch, rows, columns) tensor.

    Each round multiplies by a polynomial in the Gram matrix. So the rounds run on that small square alone, and the
    long side is touched twice in all, which halves the work. It needs fp32.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    gram = x @ x.mT
    bound = gram.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # on the largest singular value, squared
    gram /= bound
    factors: list[Tensor] = []
    for a, b, c in _QUINTICS:
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    x = functools.reduce(torch.bmm, reversed(factors)).mul_(bound.rsqrt()) @ x
    return x.mT if tall else x
