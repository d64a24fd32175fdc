"""When a run writes its checkpoint, and what goes into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from boxwright.utils.errors import Diverged, OutOfMemory, as_failure
from boxwright.utils.run.batch_size import out_of_memory
from boxwright.utils.run.folder import RunFolder
from boxwright.utils.system import console, processes
from boxwright.utils.training.checkpoint import state_of
from boxwright.utils.training.guard import Guard
from boxwright.utils.training.progress import Best
from boxwright.utils.training.state import TrainingState


class Stopped(Exception):
    """All ranks have agreed to stop."""

    def __init__(self, reason: int) -> None:
        self.reason = reason  # as `Stop.reason` gives it


@dataclass
class Saver:
    folder: RunFolder
    state: TrainingState
    guard: Guard
    best: Best
    only_at_exit: bool  # --nosave

    def save_progress(self) -> None:
        """Write `last.pt` and `results.csv`, while training goes on."""
        if self.only_at_exit:
            self.folder.write_results(self.state.progress.results)
        else:
            self._save_last()

    def save_for_exit(self) -> None:
        self._save_last()
        self.folder.writer.wait()
        self.folder.world.barrier()  # no rank may leave, and so have torchrun end the others, while rank 0 writes

    @contextmanager
    def ending_safely(self, batch_size: int) -> Iterator[None]:
        """Whatever ends a run early, keep its work and say how to go on."""
        folder = self.folder
        if not self.only_at_exit:
            folder.rescue = lambda: self._content(self.state.snapshot)
        try:
            yield
        except Stopped as stopped:
            self.save_for_exit()
            advice = f"Go on with: {folder.resume_command}"
            if stopped.reason != processes.OUT_OF_TIME:
                raise processes.interrupted(stopped.reason, advice) from None
            folder.set_status("stopped", "--time has run out")
            console.say(f"--time has run out after {console.count(self.state.progress.steps, 'step')}. {advice}")
        except Diverged:
            self.save_for_exit()  # the last healthy state, which the guard has gone back to
            raise
        except (MemoryError, RuntimeError) as error:
            if not isinstance(as_failure(error), OutOfMemory):
                raise
            has_checkpoint = folder.saved or not self.only_at_exit
            again = folder.resume_command if has_checkpoint else "start again with"
            raise out_of_memory(batch_size, folder.world, again) from None

    def _save_last(self) -> None:
        if self.folder.keeps_records:
            is_trusted = not self.guard.in_doubt and self.state.is_finite()
            self.folder.save_last(self._content(self.state.state_dict() if is_trusted else self.state.snapshot))

    def _content(self, state: dict[str, Any]) -> dict[str, Any]:
        """A training state, with the model's description and the records that a rollback leaves alone."""
        records = state_of({"guard": self.guard.record, "best": self.best})
        return self.folder.checkpoint_content(self.state.ema.model.describe(), state | records)
