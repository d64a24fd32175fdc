"""TensorBoard, where it is installed."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Board:
    """Logs each epoch's row of results. What an earlier launch logged from `first_epoch` on is discarded."""

    def __init__(self, folder: Path, first_epoch: int, wanted: bool) -> None:
        self._writer: Any = None
        if wanted and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder), purge_step=first_epoch)

    def add(self, row: Mapping[str, float | None]) -> None:
        if not self._writer:
            return
        for key, value in row.items():
            if value is not None and key != "epoch":
                self._writer.add_scalar(key, value, row["epoch"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
