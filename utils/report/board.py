"""TensorBoard, where it is installed."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Board:
    def __init__(self, folder: Path, first_epoch: int, wanted: bool) -> None:
        self._writer: Any = None
        if wanted and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder), purge_step=first_epoch)

    def add(self, row: Mapping[str, float | None]) -> None:
        for key, value in row.items():
            if self._writer and value is not None and key != "epoch":
                self._writer.add_scalar(key, value, row["epoch"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
