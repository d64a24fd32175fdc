"""Why a step went wrong, found by replaying its batches: as they were, and then in fp32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from boxwright.utils.data.samples.batches import Batch
from boxwright.utils.data.split import Split
from boxwright.utils.system import console, hardware
from boxwright.utils.training import norms
from boxwright.utils.training.loss import loss_of
from boxwright.utils.training.step import Outcome, Step, is_bad

Cause = Literal["hardware", "precision", "learning rate"]


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    explanation: str


class _Replay(NamedTuple):
    bad: bool
    layer: str  # the first one whose output was not finite


class _Testimony(NamedTuple):
    place: str
    was_bad: bool
    again: _Replay
    in_fp32: _Replay
    files: list[str]


def diagnose(step: Step, batches: Sequence[Batch], outcome: Outcome, ceiling: float, split: Split) -> Verdict:
    """Every rank replays its own batches on its own device, and all come to the same verdict."""
    backward = not is_bad(outcome.loss, ceiling)  # only the gradient was bad
    again = _replay(step, batches, step.precision, ceiling, backward)
    in_fp32 = again if step.precision == "off" else _replay(step, batches, "off", ceiling, backward)
    files = list(dict.fromkeys(split.path(image) for batch in batches for sample in batch.sources for image in sample))
    place = f"{step.world.name}, device {hardware.device_name(step.device)}"
    everyone = step.world.gather(_Testimony(place, outcome.own_fault, again, in_fp32, files))
    witnesses = [rank for rank in everyone if rank.was_bad] or everyone
    repeating = [rank for rank in witnesses if rank.again.bad]

    cause: Cause
    if not repeating:
        cause = "hardware"
        reason = (
            "The same batch is fine when replayed, so suspect the hardware: "
            f"{'; '.join(rank.place for rank in witnesses)}."
        )
    elif not any(rank.in_fp32.bad for rank in repeating):
        layer = next((rank.again.layer for rank in repeating if rank.again.layer), "")
        where = f"the first layer to overflow is {layer}" if layer else "the backward pass overflows"
        cause = "precision"
        reason = (
            f"The batch fails again in {step.precision} and is fine in fp32, so it is the precision: "
            f"{where} ({repeating[0].place})."
        )
    else:
        cause = "learning rate"
        reason = "The batch fails again, in fp32 too, so suspect the learning rate: lower lr0, or lengthen the warm-up."
    names = console.listing((file for rank in repeating or witnesses for file in rank.files), 32)
    return Verdict(cause, f"{reason}\n  The batch: {names}")


def _replay(step: Step, batches: Sequence[Batch], precision: str, ceiling: float, backward: bool) -> _Replay:
    model, overflowed = step.network.model, []

    def watch(name: str, module: torch.nn.Module) -> torch.utils.hooks.RemovableHandle:
        def note(_module: object, _inputs: object, output: Tensor) -> None:
            if not all(tensor.isfinite().all() for tensor in (output, *module.buffers())):
                overflowed.append(name)

        return module.register_forward_hook(note)

    hooks = [watch(name, module) for name, module in model.named_modules() if next(module.children(), None) is None]
    losses, finite = [], True
    # In fp32 the activations that a backward pass needs may not fit on the device, so they wait on the host.
    with norms.untouched(model), torch.set_grad_enabled(backward), torch.autograd.graph.save_on_cpu():
        for batch in batches:
            with hardware.autocast(step.device, precision):
                outputs = model(batch.inputs(step.device))
            _, height, width, _ = batch.images.shape
            loss = loss_of(step.loss, outputs, batch.targets, (width, height)).terms().sum()
            losses.append(loss.item())
            if backward:  # which leaves `.grad` alone, and so starts no all-reduce
                gradients = torch.autograd.grad(loss * len(batch.images) * step.world.size, step.optimizer.parameters)
                finite &= math.isfinite(torch.nn.utils.get_total_norm(gradients))
    for hook in hooks:
        hook.remove()
    return _Replay(
        is_bad(sum(losses) / len(losses), ceiling) or not finite or bool(overflowed), next(iter(overflowed), "")
    )
