"""A run's folder. Every rank has this object, and only rank 0's writes: in order, while training goes on."""

import dataclasses
import functools
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import cv2
import numpy as np
import torch

from boxwright.utils.errors import Failure, InputError
from boxwright.utils.options import fields
from boxwright.utils.options.hyp import Hyp, as_options, write_hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.report import tables
from boxwright.utils.run import resume
from boxwright.utils.run.writer import BackgroundWriter
from boxwright.utils.system import console, files, hardware
from boxwright.utils.system.dist import World
from boxwright.utils.training import checkpoint
from boxwright.utils.training.progress import Row

P = ParamSpec("P")
_LOCK_WAIT_SECONDS = 3  # for the workers of a killed run to notice


def _on_main(method: Callable[Concatenate["RunFolder", P], None]) -> Callable[Concatenate["RunFolder", P], None]:
    @functools.wraps(method)
    def guarded(self: "RunFolder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self.world.is_main:
            method(self, *args, **kwargs)

    return guarded


class RunFolder:
    def __init__(self, path: Path, world: World, saved: dict[str, Any] | None) -> None:
        self.path, self.world, self.saved = path, world, saved
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self.started = False
        self.epoch = 0  # epochs done, as of the last status
        self._began = time.monotonic() - (saved["training"]["seconds"] if saved else 0)
        self._saved_at = time.monotonic()
        self._period = fields.environment("BOXWRIGHT_CHECKPOINT_MINUTES", 30) * 60
        self._setup: dict[str, Any] = {}
        self.writer = BackgroundWriter()

    @property
    def seconds(self) -> float:
        """Of the run so far, over all its launches."""
        return time.monotonic() - self._began

    @property
    def checkpoint_is_due(self) -> bool:
        return self.world.is_main and time.monotonic() - self._saved_at >= self._period

    @property
    def resume_command(self) -> str:
        launch = (
            f"torchrun --nproc_per_node {self.world.local_size} {console.command('train', module=True)}"
            if self.world.size > 1
            else console.command("train")
        )
        return f"{launch} --resume {console.quote(self.path)}"

    def saved_state(self) -> dict[str, Any]:
        """The parts' states in the checkpoint that is resumed. The average is stored once, as its `model`."""
        assert self.saved is not None
        return {**self.saved["training"]["state"], "ema": self.saved["model"]}

    def read_best(self) -> dict[str, Any]:
        self.writer.wait()
        return checkpoint.load(self.best if self.best.exists() else self.last)

    @_on_main
    def describe(
        self,
        config: TrainOptions,
        hyp: Hyp,
        choices: dict[str, Any],
        derived: dict[str, str],
        circumstances: dict[str, Any],
        devices: list[torch.device],
    ) -> None:
        """Write what the run is. `choices` are the automatic options as resolved, which a resume makes anew."""
        stored, weights = resume.stored(config), Path(config.weights)
        if self.saved:
            weights_sha256 = self.saved["training"]["weights_sha256"]
        else:
            weights_sha256 = files.sha256(weights) if weights.is_file() else None
        self._setup = {
            "options": stored,
            "hyp": dataclasses.asdict(hyp),
            "circumstances": circumstances,
            "weights_sha256": weights_sha256,
        }
        # With the whole hyp inside, this one file repeats the run.
        everything = {"format": resume.OPTIONS_FORMAT, **stored, **choices, **as_options(hyp)}
        files.write_yaml(self.path / "opt.yaml", everything, "Repeat this run with: --options opt.yaml")
        table = "".join(f"\n  {key}: {value}" for key, value in derived.items())
        write_hyp(self.path / "hyp.yaml", hyp, f"Derived from the values below:{table}")
        environment = _environment(devices, self.world) | {"weights_sha256": weights_sha256}
        files.write_json(self.path / "environment.json", environment)

    @_on_main
    def set_status(self, state: str, reason: str = "", epoch: int | None = None) -> None:
        self.started = True
        if epoch is not None:
            self.epoch = epoch
        self.writer.submit(functools.partial(self._write_status, state, self.epoch, reason))

    def _write_status(self, state: str, epoch: int, reason: str) -> None:
        files.write_json(self.path / "status.json", {"state": state, "epoch": epoch, "reason": reason})

    @_on_main
    def save_weights(self, name: str, description: dict[str, Any], weights: dict[str, Any], epoch: int) -> None:
        self._save(self.best.with_name(name), {**description, "epoch": epoch, "model": weights})

    def _save(self, path: Path, content: dict[str, Any]) -> None:
        self.writer.submit(functools.partial(checkpoint.save, path, checkpoint.host_copy(content)))

    @_on_main
    def save_last(self, description: dict[str, Any], state: dict[str, Any]) -> None:
        """Write `last.pt`, and then the rows that it holds, so that `results.csv` is never ahead of it."""
        training = {
            **self._setup,
            "seconds": self.seconds,
            "state": {name: part for name, part in state.items() if name != "ema"},
        }
        self.epoch = state["progress"]["epoch"]
        self._save(self.last, {**description, "epoch": self.epoch - 1, "model": state["ema"], "training": training})
        self.write_results(state["progress"]["rows"])

    @_on_main
    def write_results(self, rows: list[Row]) -> None:
        self._saved_at = time.monotonic()
        self.writer.submit(functools.partial(self._write_results, list(rows)))

    def _write_results(self, rows: list[Row]) -> None:
        if rows:
            tables.refresh_csv(self.path / "results.csv", list(rows[0]), (row.values() for row in rows))
        else:
            (self.path / "results.csv").unlink(missing_ok=True)

    def _fail(self, failure: Failure) -> None:
        """A command that is refused at its start leaves no empty folder, and does not touch a run that was there."""
        if not self.world.is_main or (not self.started and (self.saved or (self.path / "status.json").exists())):
            return
        # torchrun hides the exit status, so there even a refusal needs its status.json.
        if self.world.size == 1 and {path.name for path in self.path.iterdir()} <= {".lock"}:
            (self.path / ".lock").unlink(missing_ok=True)
            self.path.rmdir()
        else:
            self._write_status(failure.state, self.epoch, str(failure))


def _environment(devices: list[torch.device], world: World) -> dict[str, Any]:
    return {
        "versions": {
            "boxwright": files.version(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "numpy": np.__version__,
            "opencv": cv2.__version__,
        },
        "platform": platform.platform(),
        "device": ", ".join(map(hardware.device_name, devices)),
        "world_size": world.size,
        "threads": torch.get_num_threads(),
    }


@contextmanager
def open_run(config: TrainOptions, world: World) -> Iterator[RunFolder]:
    """Create or reopen a run's folder and lock it. Rank 0 sends the others the checkpoint, which they may not see."""
    with ExitStack() as stack:

        def take() -> tuple[Path, dict[str, Any] | None]:
            path = (
                Path(config.resume)
                if config.resume
                else files.output_folder(config.runs_folder, config.name, config.exist_ok)
            )
            try:
                stack.enter_context(files.locked(path / ".lock", _LOCK_WAIT_SECONDS))
            except TimeoutError:
                raise InputError(
                    "another command is using this run", "Wait for it or stop it, or give another --name.", path
                ) from None
            for folder in (path, path / "weights"):
                files.sweep(folder)
            return path, checkpoint.load(path / "weights" / "last.pt") if config.resume else None

        path, saved = world.decide(take)
        run = RunFolder(path, world, saved)
        world.on_failure.append(run._fail)
        with closing(run.writer):  # an exit of any kind waits for what is being written
            yield run
            run.writer.wait()
        world.on_failure.remove(run._fail)
