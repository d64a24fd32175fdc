"""Ranks. One process is rank 0 of a world of 1, and only this module reads the rank variables.

Decisions and objects travel over a gloo group with a long timeout, since a rank may wait hours for another's scan of
the dataset. Gradients travel over `World.group`, which is NCCL where every rank has a GPU of its own.
"""

import functools
import io
import os
import random
import socket
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, distributed  # in some builds of torch it has nothing but is_available

from boxwright.utils.errors import Failure, InputError, as_failure, is_from_plugin
from boxwright.utils.system import console, hardware, waiting
from boxwright.utils.system.watchdog import FailureReport, StoreHost, Watchdog

T = TypeVar("T")
LONG_WAIT = timedelta(days=2)  # for a rank that is alive; longer than any that the watchdog allows a frozen one
_LEAST_NCCL_WAIT = timedelta(minutes=30)


@dataclass
class World:
    """The ranks of a run, as one of them sees them.

    Each function in `on_failure` is called once on every surviving rank before the process ends. That may be from the
    watchdog's thread, while the main one is stuck in a collective, so it must use neither a collective nor a GPU.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # processes that share this node's CPUs and memory
    group: Any = None
    store: Any = None
    collectives: int = 0  # entered so far, which shows the watchdog who waits for whom
    frozen: tuple[int, ...] = ()  # the ranks that have stopped answering, if that is what ends the run
    on_failure: list[Callable[[Failure], None]] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_first_survivor(self) -> bool:
        """Whether it falls to this rank to write of a failure. That is rank 0, unless rank 0 is frozen."""
        return all(rank in self.frozen for rank in range(self.rank))

    @property
    def cpus(self) -> int:
        """This rank's share of the node's CPUs."""
        return max(hardware.cpu_count() // self.local_size, 1)

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"

    def seed(self, *numbers: int) -> None:
        """Seed this rank's process-wide generators, which layers such as dropout draw from."""
        seed = int(np.random.SeedSequence([*numbers, self.rank]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    def devices(self, request: str) -> list[torch.device]:
        """This rank's devices. There are several only in a world of 1."""
        devices = hardware.select_devices(request)
        if devices[0].type != "cuda":
            return devices
        if self.size > 1:
            if request in ("", "cuda"):
                devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            devices = [devices[self.local_rank % len(devices)]]
        torch.cuda.set_device(devices[0])
        return devices

    def connect(self, device: torch.device) -> None:
        """Open the group that carries tensors on `device`."""
        if self.size == 1:
            return
        places = self.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), str(device)))
        shares_gpus = device.type == "cuda" and len(set(places)) < self.size
        if shares_gpus:
            console.warn(
                "there are more ranks than GPUs that --device names, so they share GPUs over gloo, which is slow."
            )
        if device.type == "cuda" and not shares_gpus and distributed.is_nccl_available():
            # At its timeout NCCL aborts the process, so the watchdog must come first. Only NCCL can see a GPU hang.
            timeout = max(timedelta(seconds=3 * waiting.timeout()), _LEAST_NCCL_WAIT)
            self.group = distributed.new_group(backend="nccl", timeout=timeout)
        else:
            self.group = distributed.new_group(backend="gloo", timeout=LONG_WAIT)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            self.collectives += 1
            distributed.all_reduce(tensor, group=self.group)
        return tensor

    def blend(self, tensor: Tensor, weight: float) -> None:
        """Replace a tensor by its sum over the ranks, each rank's times its own weight."""
        if self.size > 1 and tensor.numel():
            self.sum(tensor.mul_(weight))

    def max(self, *values: int) -> list[int]:
        """The highest of each value over the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        self.collectives += 1
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.max(flag)[0])

    def barrier(self) -> None:
        self.max(0)

    def require_same(self, value: object, what: str) -> None:
        """Refuse to go on where a node has another copy of something than rank 0 has."""
        if self.decide(lambda: value) != value:
            raise InputError(f"{what} differs from that of rank 0", "Give every node the same files.")

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self.collectives += 1
            distributed.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            self.collectives += 1
            distributed.gather_object(value, values or None)
        return values

    def decide(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0, and give every rank its result."""
        if self.size == 1:
            return function()
        result = function() if self.is_main else None
        # A checkpoint has hundreds of views of a few vectors. A plain pickle would hold a whole vector for each view.
        packed = io.BytesIO()
        torch.save(result, packed)
        message = [packed.getvalue()]
        self.collectives += 1
        distributed.broadcast_object_list(message)
        return cast(T, result if self.is_main else torch.load(io.BytesIO(message[0]), weights_only=False))

    def in_turn(self, function: Callable[[], T]) -> T:
        """Call a function that fills a cache: on rank 0, then on each other node's first rank, then on the rest."""
        leads_other_node = self.local_rank == 0 and not self.is_main
        is_other = not self.is_main and not leads_other_node
        for is_own_turn in (self.is_main, leads_other_node, is_other):
            if is_own_turn:
                result = function()
            self.barrier()
        return result

    def relay(self, key: str, value: int) -> int:
        """Post a value that is not 0, and read what any rank has posted. Unlike a collective, it waits for nobody."""
        if self.size == 1:
            return value
        if value:
            self.store.set(key, str(value))
        return int(self.store.get(key)) if self.store.check([key]) else 0


@contextmanager
def join() -> Iterator[World]:
    """Join the ranks that torchrun started, if any. An error on one of them is shown once and ends them all."""
    world = _read_world()
    watched: AbstractContextManager[None] = _alone(world) if world.size == 1 else _among_ranks(world)
    with hardware.generators_kept(), watched:
        yield world


def _read_world() -> World:
    size = _variable("WORLD_SIZE", default=1, low=1)
    if size == 1:
        _refuse_bare_srun()
        return World()
    if not distributed.is_available():
        raise InputError("this build of torch has no torch.distributed", "Start one process, without torchrun.")
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}", "Start with torchrun, or unset WORLD_SIZE."
        )
    _variable("MASTER_PORT", default=0, high=65535)
    rank = _variable("RANK", default=0, high=size - 1)
    return World(rank, size, _variable("LOCAL_RANK", default=0), _variable("LOCAL_WORLD_SIZE", default=1, low=1))


def _variable(name: str, default: int, low: int = 0, high: int = 1_000_000) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or not low <= int(text) <= high:
        raise InputError(f"{name} cannot be {text!r}", f"Give {low} to {high}, or let torchrun set it.")
    return int(text)


def _refuse_bare_srun() -> None:
    has_other_tasks = _variable("SLURM_STEP_NUM_TASKS", default=1) > 1 or _variable("SLURM_PROCID", default=0) > 0
    if has_other_tasks and "WORLD_SIZE" not in os.environ:
        raise InputError(
            "srun started several tasks without torchrun, so each would train alone into the same folder",
            "Start one task a node and let it run torchrun: srun --ntasks-per-node 1 torchrun ... train.py.",
        )


@contextmanager
def _alone(world: World) -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        _record(world, as_failure(error) or Failure(repr(error)))
        raise


@contextmanager
def _among_ranks(world: World) -> Iterator[None]:
    def record(report: FailureReport) -> None:
        world.frozen = report.frozen
        _record(world, report.failure())

    watchdog = Watchdog(world.rank, world.size, _store_host(world), lambda: world.collectives, record)
    try:
        _meet(world, watchdog)
        with console.muted(not world.is_main):
            yield
        world.barrier()
    except (Exception, KeyboardInterrupt) as error:
        raise watchdog.fail(_report(world, error, watchdog)).failure() from None
    finally:
        watchdog.leave()
    distributed.destroy_process_group()


def _store_host(world: World) -> StoreHost:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return StoreHost(f"rank 0 at {address}", (0,))
    # Its whole node may be gone, so each node's first rank has to act as if it were the first of all.
    return StoreHost(f"torchrun at {address}", tuple(range(world.rank - world.local_rank)))


def _meet(world: World, watchdog: Watchdog) -> None:
    """Open the store and the group for decisions. The watchdog limits each wait, and names who is missing."""
    shared = _open_store(world.rank)
    watchdog.start_heartbeat(shared)
    watchdog.prefix = _fresh_prefix(shared, world.rank, world.size)
    world.store = distributed.PrefixStore(watchdog.prefix, shared)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=world.store, rank=world.rank, world_size=world.size, timeout=LONG_WAIT)


@functools.cache
def _open_store(rank: int) -> Any:
    """Once a process, since rank 0 may host the store, and a second host would race the first for its port."""
    from torch.distributed.rendezvous import rendezvous

    # Given the true size, the host would wait here for all ranks, before a heartbeat can show which are missing.
    store, _, _ = next(rendezvous("env://", rank=rank, world_size=1, timeout=LONG_WAIT))
    return store


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on keys that nobody has used. The store outlives restarts and runs, with their addresses and failures.

    torchrun's restart count would not do: each node counts for itself. So every rank posts a new token, and rank 0
    answers whatever tokens it finds, stale or not, until all have confirmed its own.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"boxwright/token/{rank}", token)
        prefix: str = store.get(f"boxwright/answer/{token}").decode()
        store.set(f"{prefix}/confirmed/{rank}", "")
        return prefix
    while unconfirmed := [other for other in range(1, size) if not store.check([f"{token}/confirmed/{other}"])]:
        for other in unconfirmed:
            if store.check([f"boxwright/token/{other}"]):
                their_token = store.get(f"boxwright/token/{other}").decode()
                store.set(f"boxwright/answer/{their_token}", token)
        time.sleep(0.02)
    return token


def _report(world: World, error: BaseException, watchdog: Watchdog) -> FailureReport:
    """What to tell the other ranks of an error on this one."""
    failure = as_failure(error)
    if failure is None and _is_lost_connection(error):
        if suspected := watchdog.suspect():  # the rank that left has given up on the same one, a little sooner
            return suspected
        failure = Failure("another rank has died or cannot be reached. Go on with --resume.")
    if failure is None:
        failure = Failure("".join(traceback.format_exception(error)).rstrip())
    # The ranks agree to stop or to give up, so that is no one rank's doing.
    message = f"[{world.name}] {failure}" if failure.state == "failed" else str(failure)
    return FailureReport(message, failure.status, failure.state, world.rank)


def _is_lost_connection(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError) or is_from_plugin(error):
        return False
    text = str(error).lower()
    if isinstance(error, distributed.DistNetworkError):
        return "listen" not in text  # a port that is taken
    return "gloo" in text and any(word in text for word in ("connect", "peer", "timed out", "broken pipe"))


def _record(world: World, failure: Failure) -> None:
    for callback in list(world.on_failure):
        with suppress(Failure, OSError):  # the disk may be what failed
            callback(failure)
