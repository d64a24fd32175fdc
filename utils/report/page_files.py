"""Reading back what a run, a validation or a check has written, for its page."""

import enum
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from boxwright.utils.evaluation.metrics import METRIC_COLUMNS, fitness
from boxwright.utils.report import tables
from boxwright.utils.system import ownership
from boxwright.utils.training import results

MOST_ROWS = 200  # of one table

Json = dict[str, Any]


class Kind(enum.Enum):
    """The command that a page is about."""

    RUN = "Training run"
    VALIDATION = "Validation"
    CHECK = "Dataset check"


# In a folder that several commands have used, each page shows only its own command's files.
_FILES = {
    Kind.RUN: ownership.TRAINING_FILES,
    Kind.VALIDATION: ownership.VALIDATION_FILES,
    Kind.CHECK: ownership.CHECK_FILES,
}


class Table(NamedTuple):
    """The start of a CSV file. It has no rows if the file is absent."""

    file: str
    rows: list[dict[str, str]]
    length: int  # of the whole file, in rows


class Validated(NamedTuple):
    """An epoch that ended with a validation."""

    epoch: int  # from 1, as on the console
    map50: float
    map: float
    training_loss: float


@dataclass(frozen=True)
class Subject:
    """What a page is about. Anything that is not known is empty."""

    weights: str
    data: str
    split: str
    framing: str  # the size of the network's input, and of the tiles
    flags: Sequence[str]  # that val.py and detect.py need beside --weights, to give the same boxes
    data_flags: Sequence[str]  # that val.py needs, to read the same labels


class Outputs:
    """The files of one command. One that is absent, or somebody else's, reads as empty."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.folder, self.kind = folder, kind
        self._own = set(ownership.own_files(folder, _FILES[kind]))
        self.options: Json = yaml.safe_load(self._text("opt.yaml")) or {}
        self.dataset = self._json("dataset.json")
        self.metrics = self._json("metrics.json")
        self.comparison = self._json("comparison.json")
        self.results = results.parse(self._text("results.csv"))

        self.problems = self._table("problems.csv")
        self.duplicates = self._table("duplicates.csv")
        self.suspects = self._table("suspects.csv")
        self.thresholds = self._table("thresholds.csv")
        self.images = self._table("images.csv")

    def files(self, pattern: str) -> list[Path]:
        return [path for path in sorted(self.folder.glob(pattern)) if path in self._own]

    @property
    def classes(self) -> dict[str, Json]:
        """The figures of each class that has labels, weakest first."""
        labelled = [(name, row) for name, row in self.metrics.get("per_class", {}).items() if row["boxes"]]
        return dict(sorted(labelled, key=lambda item: item[1]["map"]))

    @property
    def training_boxes(self) -> dict[str, int]:
        """Of each class, if the folder is a run's or a check's."""
        return dict(self.dataset["splits"]["train"]["boxes_per_class"]) if self.dataset else {}

    @property
    def untaught_classes(self) -> list[str]:
        """Those that have boxes in val, and none in train."""
        absent = [name for name, count in self.training_boxes.items() if not count]
        return [name for name in absent if self.dataset["splits"]["val"]["boxes_per_class"][name]]

    @property
    def problem_counts(self) -> Counter[str]:
        """The findings of each kind, in all splits."""
        return sum((Counter(split["problems"]) for split in self.dataset.get("splits", {}).values()), Counter())

    @property
    def validated(self) -> list[Validated]:
        epochs = []
        for number, row in enumerate(self.results, 1):
            map50, map50_95 = row[METRIC_COLUMNS["map50"]], row[METRIC_COLUMNS["map"]]
            if map50 is not None and map50_95 is not None:
                loss = sum(value or 0 for column, value in row.items() if column.startswith("train/"))
                epochs.append(Validated(number, map50, map50_95, loss))
        return epochs

    @property
    def best_epoch(self) -> Validated | None:
        """That of `best.pt`. While nothing is found at all, it is the latest."""
        finding = [epoch for epoch in self.validated if epoch.map50 > 0] or self.validated[-1:]
        return max(finding, key=lambda epoch: fitness(epoch.map50, epoch.map), default=None)

    @property
    def confusions(self) -> list[tuple[int, str, str]]:
        """(boxes, true class, predicted class) of each pair of two classes, commonest first."""
        names = self.metrics.get("per_class", {})
        pairs = [
            (int(row["boxes"]), row["true"], row["predicted"])
            for path in self.files("confusion_matrix.csv")
            for row in tables.read_csv(path)
            if row["true"] != row["predicted"] and row["true"] in names and row["predicted"] in names
        ]
        return sorted(pairs, key=lambda pair: -pair[0])

    def _text(self, name: str) -> str:
        return "".join(path.read_text("utf-8", "surrogateescape") for path in self.files(name))

    def _json(self, name: str) -> Json:
        content: Json = json.loads(self._text(name) or "{}")
        return content

    def _table(self, name: str) -> Table:
        rows = (row for path in self.files(name) for row in tables.read_csv(path))
        first = list(itertools.islice(rows, MOST_ROWS))
        return Table(name, first, len(first) + sum(1 for _ in rows))
