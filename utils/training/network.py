"""Wrapping a model for several ranks or GPUs, and for the compiler."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .. import console, hardware
from ..config import TrainOptions
from ..dist import World
from ..errors import InputError
from . import norms

_SETTLING_SIDE = 256  # two cells at the coarsest stride that a model can have


class _InPrecision(nn.Module):
    """Autocast inside the module, because DataParallel's threads would fall back from bf16 to fp16."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, precision: str = "off") -> Any:
        with hardware.autocast(images.device, precision):
            return self.model(images)


class Network:
    """The model as a step calls it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.forward: Any = _InPrecision(model)  # called with the images and the precision
        self.distributed: DistributedDataParallel | None = None
        self.own_gradients: list[Tensor] = []  # a sum for each bucket, from before the ranks' were mixed

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[None]:
        """Hold back the all-reduce. This must enclose the forward pass too."""
        return self.distributed.no_sync() if self.distributed and more_to_come else nullcontext()

    def distribute(self, world: World, device: torch.device) -> None:
        def reduce(group: Any, bucket: GradBucket) -> Future[Tensor]:
            self.own_gradients.append(bucket.buffer().sum())
            return allreduce_hook(group, bucket)

        # Running statistics do not act on training, so they are sent before validation only. torch 2.13 renamed this.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self.forward = self.distributed = DistributedDataParallel(self.forward, process_group=world.group, **no_buffers)
        self.distributed.register_comm_hook(world.group, reduce)
        # DDP regroups its buckets after its first backward pass, and with them the order of sums. Getting that over
        # with makes the first step of a resumed run the same as that step of an uninterrupted one.
        with norms.untouched(self.model):
            outputs = self.distributed(
                torch.zeros(1, 3, _SETTLING_SIDE, _SETTLING_SIDE, device=device).to(memory_format=torch.channels_last)
            )
            sum(output.sum() * 0 for output in outputs).backward()  # type: ignore[union-attr]
        self.model.zero_grad()


def parallelise(model: nn.Module, devices: list[torch.device], world: World, config: TrainOptions) -> Network:
    network = Network(model)
    if len(devices) > 1:
        if config.sync_bn or config.compile:
            raise InputError(
                "--sync-bn and --compile do not work with several GPUs in one process",
                f"Start with: torchrun --nproc_per_node {len(devices)} train.py ...",
            )
        console.notice(f"this is DataParallel. DDP is faster: torchrun --nproc_per_node {len(devices)} train.py ...")
        network.forward = nn.DataParallel(network.forward, [device.index for device in devices])
    elif world.size > 1:
        if config.sync_bn:
            norms.synchronise(model, world)
        network.distribute(world, devices[0])
    elif config.sync_bn:
        console.notice("with one rank, BatchNorm sees the whole batch already, so --sync-bn has nothing to add.")
    if config.compile:
        network.forward = torch.compile(network.forward)
    return network
