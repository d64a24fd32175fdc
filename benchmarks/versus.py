"""Boxwright beside Ultralytics: yolov8n from scratch, in turn on one machine. It takes about 80 minutes on 2 cores.

The peer needs an environment of its own:  python -m venv PEER && PEER/bin/pip install ultralytics
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import statistics
from pathlib import Path

import common
import cv2
from contestants import Boxwright, Ultralytics, shared_dataset, write_dataset

from boxwright.utils.data.dataset import load_dataset
from boxwright.utils.report import plots
from boxwright.utils.system import console, files

PEER_EPOCHS = 30
# The peer's best known flags for a short run on small data.
SKILLED = {"optimizer": "AdamW", "lr0": 0.003, "batch": 8, "nbs": 8, "warmup_epochs": 1, "warmup_bias_lr": 0}
SKILLED |= {"mosaic": 0, "scale": 0.2, "cache": "ram", "channels_last": True, "deterministic": False}
SKILLED_EPOCHS = 10
# What the peer's defaults come to on these datasets, in our flags.
ALIKE = {"batch": 16, "hyp": "hyp.scratch-low.yaml", "optimizer": "AdamW", "epochs": 4}
SMALL = {"epochs": 30, "imgsz": 96}  # where the costs that do not shrink with the pixels show


class Contest:
    """Every result is kept in `results.json`, so the same command goes on after an interruption."""

    def __init__(self, options):
        self.folder, self.imgsz = options.folder, options.imgsz
        self.file = self.folder / "results.json"
        self.results = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.ours, self.peer = Boxwright(options.device), Ultralytics(options.device, options.peer, self.folder)

    def once(self, key, measure):
        if key not in self.results:
            print(f"Measuring: {key}", flush=True)
            self.results[key] = measure()
            files.write_json(self.file, self.results)
        return self.results[key]

    def data(self, dataset):
        return shared_dataset(dataset, self.folder / dataset)

    def run(self, program, dataset, title, splits=("val", "test"), **options):
        def measure():
            folder, data = self.folder / "runs" / key.replace(" ", "-"), self.data(dataset)
            times = program.train(folder, data=data, **options)
            return times | {split: program.score(folder, data, split, options["imgsz"]) for split in splits}

        options = {"imgsz": self.imgsz} | options
        name = f"{type(program).__name__}, {title}"
        key = f"{dataset} {name.replace(',', '')} {options['epochs']}"
        return self.once(key, measure) | {"name": name}

    def race(self, dataset):
        """The peer's two runs, then ever longer ones of ours until one is as good, then one as long as the peer's."""
        defaults = self.run(self.peer, dataset, "defaults", epochs=PEER_EPOCHS)
        skilled = self.run(self.peer, dataset, "tuned", epochs=SKILLED_EPOCHS, **SKILLED)
        ladder = [self.run(self.ours, dataset, "defaults", epochs=2)]
        while (last := ladder[-1])["val"] < defaults["val"] and last["whole"] < defaults["whole"] / 2:
            growth = min(defaults["val"] / max(last["val"], 1e-3), 4) ** 0.5
            ladder.append(self.run(self.ours, dataset, "defaults", epochs=math.ceil(len(last["curve"]) * growth)))
        each = (last["epochs"][-1] - last["start"]) / len(last["curve"])
        epochs = len(last["curve"]) + int(0.95 * (defaults["whole"] - last["whole"]) / each)
        return [defaults, skilled, *ladder, self.run(self.ours, dataset, "defaults", epochs=epochs)]

    def epoch_rows(self, dataset):
        peer = self.run(self.peer, dataset, "defaults", epochs=PEER_EPOCHS)
        peer_start = self.run(self.peer, dataset, "tuned", epochs=SKILLED_EPOCHS, **SKILLED)["start"]
        ours = self.run(self.ours, dataset, "the peer's recipe", splits=(), **ALIKE)
        yield compared(f"{dataset}: seconds an epoch, same recipe", an_epoch(ours), an_epoch(peer))
        second_start = self.run(self.ours, dataset, "second start", splits=(), epochs=1)["start"]
        yield compared(f"{dataset}: seconds to the first step, index cached", second_start, peer_start)

    def loader_rows(self):
        for size, cache, batch, count in [(None, "ram", 8, 600), (None, "off", 8, 600), ((4000, 3000), "off", 2, 150)]:
            title = f"mosaics a second, {'12-megapixel' if size else 'COCO'} photos, {'un' * (cache == 'off')}cached"
            arguments = self.repeated("coco-sample", 2 * count, size), cache, batch, count
            peer = self.probe(title, self.peer, "peer_mosaics", *arguments)
            yield compared(title, self.probe(title, self.ours, "our_mosaics", *arguments), peer, rate=True)
            title += ", our colour too"
            yield compared(title, self.probe(title, self.ours, "our_mosaics", *arguments, "colour"), peer, rate=True)

    def validation_rows(self):
        title, count = "ms an image of validation outside the network", 1000
        arguments = self.repeated("bccd", count), common.SHARED / "weights" / "yolov8-narrow-bccd.pt", count
        ours = self.probe(title, self.ours, "our_validation", *arguments)
        yield compared(title, ours, self.probe(title, self.peer, "peer_validation", *arguments))

    def probe(self, title, program, name, *arguments):
        return self.once(f"{name}: {title}", lambda: program.probe(name, *arguments))

    def repeated(self, name, count, size=None):
        """A dataset whose train is the val of a shared one, resized if asked and repeated up to `count` files."""
        root = self.folder / f"{name}-{count}"
        if not root.exists():
            with console.muted():
                dataset = load_dataset(str(common.SHARED / "data" / name), ["val"])
            split = dataset.splits["val"]
            write_dataset(root, {"train": split, "val": split}, dataset.names)
            for file in root.glob("images/train/*.jpg") if size else ():
                cv2.imwrite(str(file), cv2.resize(cv2.imread(str(file)), size, interpolation=cv2.INTER_CUBIC))
            for number, (folder, suffix) in itertools.product(
                range(len(split), count), [("images", "jpg"), ("labels", "txt")]
            ):
                os.link(*(root / folder / "train" / f"{name}.{suffix}" for name in (number % len(split), number)))
        return root / "data.yaml"


def an_epoch(run):
    """With its validation and checkpoint."""
    return statistics.median(end - start for start, end in itertools.pairwise(run["epochs"]))


def compared(title, ours, peer, rate=False):
    return [title, f"{ours:.3g}", f"{peer:.3g}", f"{ours / peer if rate else peer / ours:.2f}"]


def run_rows(dataset, runs):
    for run in runs:
        yield [
            dataset,
            run["name"],
            len(run["curve"]),
            f"{run['whole']:.0f}",
            f"{run['cores']:.1f}",
            f"{run['val']:.3f}",
            f"{run['test']:.3f}",
        ]


def plot(path, races):
    colours = {"Boxwright, defaults": "C0", "Ultralytics, defaults": "C3", "Ultralytics, tuned": "C1"}
    with plots.figure(path, 1, len(races), (5 * len(races), 4)) as grid:
        for axes, (dataset, runs) in zip(grid, races.items(), strict=True):
            for name, colour in colours.items():
                own = [run for run in runs if run["name"] == name]
                axes.plot(
                    own[-1]["epochs"], own[-1]["curve"][: len(own[-1]["epochs"])], color=colour, lw=0.8, alpha=0.5
                )
                axes.plot([run["whole"] for run in own], [run["val"] for run in own], "o", color=colour, label=name)
            axes.set(
                title=dataset, xlabel="seconds of wall time", ylabel="mAP50-95 on val", xlim=(0, None), ylim=(0, None)
            )
        grid[0].figure.legend(*grid[0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=3)
        grid[0].figure.supxlabel(
            "Dots are whole runs, scored by pycocotools. Lines are each program's own log.", size=8
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=lambda path: Path(path).absolute(), help="the peer's virtual environment")
    parser.add_argument("--folder", type=lambda path: Path(path).absolute(), default="runs/versus")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--datasets", nargs="+", default=["bccd", "aquarium"], help="folders of ../shared/data")
    parser.add_argument("--parts", nargs="+", default=["race", "epoch", "loader", "validation", "small"])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    os.environ["BOXWRIGHT_CACHE"] = str(options.folder / "cache")
    contest, first = Contest(options), options.datasets[0]

    races = {dataset: contest.race(dataset) for dataset in options.datasets if "race" in options.parts}
    runs = [row for dataset, race in races.items() for row in run_rows(dataset, race)]
    if "small" in options.parts:
        small = [contest.run(program, first, "small images", **SMALL) for program in (contest.peer, contest.ours)]
        runs += run_rows(f"{first}, {SMALL['imgsz']} px", small)
    parts = {
        "epoch": contest.epoch_rows(first),
        "loader": contest.loader_rows(),
        "validation": contest.validation_rows(),
    }
    measures = [row for part, rows in parts.items() if part in options.parts for row in rows]
    if races:
        plot(options.folder / "versus.png", races)
    with open("versus.md", "w") as file, contextlib.redirect_stdout(file):
        common.show(["Data", "Run", "Epochs", "Seconds", "Busy cores", "val", "test"], runs)
        print()
        common.show(["Measure", "Boxwright", "Ultralytics", "Times as fast"], measures)
    print(Path("versus.md").read_text(), f"\nThe tables and the plot are in {options.folder}.")
