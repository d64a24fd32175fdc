"""Ranks. One process is rank 0 of a world of 1, and only this module reads the rank variables.

Decisions and objects travel over a gloo group with a long timeout, since a rank may wait hours for another's scan of
the dataset. Gradients travel over `World.group`, which is NCCL where every rank has a GPU of its own.
"""

import functools
import json
import os
import random
import socket
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from boxwright.utils.errors import Failure, InputError, as_failure
from boxwright.utils.system import console, hardware

T = TypeVar("T")
LONG_WAIT = timedelta(hours=24)
FAILURE_GRACE_SECONDS = 5


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # processes that share this node's CPUs and memory
    group: Any = None
    store: Any = None
    heard: str = ""  # the first failure of any rank, as it was published
    on_failure: list[Callable[[Failure], None]] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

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
        named = hardware.select_devices(request)
        if self.size > 1 and named[0].type == "cuda":
            named = (
                named
                if request not in ("", "cuda")
                else [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            )
            named = [named[self.local_rank % len(named)]]
        if named[0].type == "cuda":
            torch.cuda.set_device(named[0])
        return named

    def connect(self, device: torch.device) -> None:
        """Open the group that carries tensors on `device`."""
        if self.size == 1:
            return
        places = self.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), str(device)))
        shared = device.type == "cuda" and len(set(places)) < self.size
        if shared:
            console.warn(
                "there are more ranks than GPUs that --device names, so they share GPUs over gloo, which is slow."
            )
        use_nccl = device.type == "cuda" and not shared and distributed.is_nccl_available()
        self.group = distributed.new_group(backend="nccl" if use_nccl else "gloo")

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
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
            distributed.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            distributed.gather_object(value, values or None)
        return values

    def decide(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0, and give every rank its result."""
        result = [function() if self.is_main else None]
        if self.size > 1:
            distributed.broadcast_object_list(result)
        return cast(T, result[0])

    def in_turn(self, function: Callable[[], T]) -> T:
        """Call a function that fills a cache: on rank 0, then on each other node's first rank, then on the rest."""
        own_turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for turn in range(3):
            if turn == own_turn:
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
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        _refuse_bare_srun()
        world = World()
        try:
            yield world
        except (Exception, KeyboardInterrupt) as error:
            _record(world, as_failure(error) or Failure(repr(error)))
            raise
        return

    world = _initialise()
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(world, finished), daemon=True)
    watcher.start()
    try:
        with console.muted(not world.is_main):
            yield world
        world.barrier()
    except (Exception, KeyboardInterrupt) as error:
        failure = _first_failure(world, error)
        _record(world, failure)
        _let_others_hear(world)
        raise failure from None
    finally:
        finished.set()
        watcher.join()
    distributed.destroy_process_group()


def _initialise() -> World:
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise InputError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}", "Start with torchrun, or unset WORLD_SIZE."
        )
    shared, rank, size = _rendezvous()
    store = PrefixStore(_fresh_prefix(shared, rank, size), shared)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=LONG_WAIT)
    return World(
        rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), store=store
    )


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """Once a process, since rank 0 may host the store, and a second host would race the first for its port."""
    store, rank, size = next(rendezvous("env://", timeout=timedelta(minutes=30)))
    return store, rank, size


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on keys that nobody has used. The store outlives restarts and runs, with their addresses and failures.

    torchrun's restart count would not do: each node counts for itself. So every rank posts a new token, and rank 0
    answers whatever tokens it finds, stale or not, until all have confirmed its own.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"boxwright/token/{rank}", token)
        prefix: str = store.get(f"boxwright/answer/{token}").decode()
        store.set(f"{prefix}/confirmed/{rank}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    while missing := [other for other in range(1, size) if not store.check([f"{token}/confirmed/{other}"])]:
        for other in (other for other in missing if store.check([f"boxwright/token/{other}"])):
            store.set(f"boxwright/answer/{store.get(f'boxwright/token/{other}').decode()}", token)
        if time.monotonic() > deadline:
            raise Failure(f"these ranks have not started: {console.listing(missing)}.")
        time.sleep(0.02)
    return token


def _refuse_bare_srun() -> None:
    several = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or int(os.environ.get("SLURM_PROCID", 0)) > 0
    if several and "WORLD_SIZE" not in os.environ:
        raise InputError(
            "srun started several tasks without torchrun, so each would train alone into the same folder",
            "Start one task a node and let it run torchrun: srun --ntasks-per-node 1 torchrun ... train.py.",
        )


def _first_failure(world: World, error: BaseException) -> Failure:
    """Publish an error unless another came first: those that follow are mostly its echo, as broken connections."""
    own = as_failure(error)
    message = str(own) if own else "".join(traceback.format_exception(error)).rstrip()
    if own is None and "gloo" in str(error).lower():
        message = "another rank has died or cannot be reached. Go on with --resume."
    own = own or Failure()
    # The ranks agree to stop or to give up, so that is no one rank's doing.
    claim = json.dumps(
        [f"[{world.name}] {message}" if own.state == "failed" else message, own.status, own.state, world.rank]
    )
    with suppress(RuntimeError):  # the store's host may be what died
        _hear(world, world.store.compare_set("failure", "", claim).decode())
    failure = _published(world.heard or claim)
    if world.heard in ("", claim):
        console.failure(failure)
    return failure


def _hear(world: World, claim: str) -> None:
    world.heard = claim
    world.store.set(f"heard/{world.rank}", "")


def _let_others_hear(world: World) -> None:
    """Rank 0 may host the store. A rank that found it gone would report that as a second failure."""
    deadline, keys = time.monotonic() + FAILURE_GRACE_SECONDS, [f"heard/{rank}" for rank in range(world.size)]
    with suppress(RuntimeError):
        while world.is_main and time.monotonic() < deadline and not world.store.check(keys):
            time.sleep(0.05)


def _published(claim: str) -> Failure:
    message, status, state, _rank = json.loads(claim)
    failure = Failure(message)
    failure.status, failure.state, failure.shown = status, state, True
    return failure


def _record(world: World, failure: Failure) -> None:
    for callback in world.on_failure:
        with suppress(Failure, OSError):  # the disk may be what failed
            callback(failure)


def _watch(world: World, finished: threading.Event) -> None:
    """End this rank if another has failed and this one does not notice, as in an NCCL collective or a long scan."""
    with suppress(RuntimeError):
        while not finished.wait(1):
            if world.store.check(["failure"]):
                _hear(world, world.store.get("failure").decode())
                failure = _published(world.heard)
                if not finished.wait(2 * FAILURE_GRACE_SECONDS):
                    _record(world, failure)
                    os._exit(failure.status)
