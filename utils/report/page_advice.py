"""What to do next: sentences that a folder's figures bear out, the most pressing first."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from boxwright.utils.data.checks.balance import FEW_BOXES
from boxwright.utils.data.sources.record import BAD_LABEL, WARNINGS
from boxwright.utils.options.common import RANDOM_BACKBONE
from boxwright.utils.report.lines import pretraining_hint
from boxwright.utils.report.page_files import Kind, Outputs, Subject
from boxwright.utils.system import console

_NOTHING_LEARNT = 0.05  # mAP50
_CLEAR_CHANGE = 0.01  # of mAP50-95 between epochs
_EARLY = 0.75  # the share of a run's epochs that come before its last part
_LONGER = 3  # times the epochs, for a run that was still improving
_WEAK = 0.6  # of the mean AP
_COMMON_CONFUSION = 0.1  # of a class's boxes
_MOST_NAMED = 5  # classes in one sentence


class Advice(NamedTuple):
    action: str
    reason: str
    command: str = ""


_CORRECT_LABELS = Advice(
    "Correct the bad labels, and check again.",
    "They are listed under Problems. Training refuses them, unless it has --skip-bad.",
)
_TRAIN = Advice(
    "Train.",
    "See in the pictures under Dataset that the boxes sit on their objects. "
    "Then give the same command without --check.",
)


def advise(outputs: Outputs, subject: Subject) -> list[Advice]:
    advice = list(_on_data(outputs))
    if outputs.kind is Kind.CHECK:
        return [_CORRECT_LABELS, *advice] if outputs.problem_counts[BAD_LABEL] else [*advice, _TRAIN]
    if outputs.metrics.get("map") is None:
        return advice
    if outputs.metrics["map50"] < _NOTHING_LEARNT:
        text = f"The model finds next to nothing here: mAP50 is {outputs.metrics['map50']:.3f}."
        remedy = "See in the pictures below that the labels sit on their objects and have the right names."
        return [*advice, Advice("Look at the labels.", f"{text} {remedy}"), *_on_training(outputs)]
    if subject.split == "train":  # whose figures do not tell what the model lacks, or how to use it
        return list(_on_labels(outputs, subject))
    return [
        *advice,
        *_on_training(outputs),
        *_on_classes(outputs),
        *_on_labels(outputs, subject),
        *_on_use(outputs, subject),
    ]


def _on_data(outputs: Outputs) -> Iterator[Advice]:
    is_check = outputs.kind is Kind.CHECK
    where = "They are listed under Problems." if is_check else "--check lists them."
    for kind, count in outputs.problem_counts.items():
        if kind in WARNINGS and not (is_check and kind == BAD_LABEL):  # which has its own advice
            yield Advice("Look at what was read.", f"The dataset has {WARNINGS[kind]}: {count:,}. {where}")
    if outputs.duplicates.length:
        yield Advice("Keep the splits apart.", "Move the images of each pair under Leaks into one split.")
    for pair, count in outputs.dataset.get("shared_images", {}).items():
        if count and not outputs.duplicates.length:
            shared = f"{pair} share {console.count(count, 'image')}, byte for byte, which flatters mAP."
            yield Advice("Keep the splits apart.", shared)
    if tile_advice := outputs.dataset.get("tile_advice"):
        yield Advice("Train by tiles.", tile_advice)
    if untaught := outputs.untaught_classes:
        text = f"val has boxes of {console.listing(untaught, _MOST_NAMED)}, and train has none to learn from."
        yield Advice("Add training images of the missing classes.", text)
    for warning in outputs.dataset.get("warnings", []):
        yield Advice("Make val a fair test.", warning)


def _on_training(outputs: Outputs) -> Iterator[Advice]:
    options, best = outputs.options, outputs.best_epoch
    if not options or best is None:
        return
    image_count = outputs.dataset["splits"]["train"]["images"]
    has_trained_backbone = options["backbone"] and options["backbone_weights"] != RANDOM_BACKBONE
    if hint := pretraining_hint(bool(options["weights"] or has_trained_backbone), options["data"], image_count):
        yield Advice("Start from pretrained weights.", f"This run started from random ones, and {hint}.")

    last = outputs.validated[-1]
    early = [epoch for epoch in outputs.validated if epoch.epoch <= _EARLY * last.epoch]
    if not early:
        return
    early_best = max(early, key=lambda epoch: epoch.map)
    if best.map >= early_best.map + _CLEAR_CHANGE:
        yield Advice(
            "Train for longer.",
            f"mAP50-95 was still rising late in the run: from {early_best.map:.3f} at epoch {early_best.epoch} "
            f"to {best.map:.3f} at epoch {best.epoch}. Try --epochs {_LONGER * last.epoch}.",
        )
        return
    late_best = max(epoch.map for epoch in outputs.validated[len(early) :])
    if late_best <= best.map - _CLEAR_CHANGE and last.training_loss < best.training_loss:
        yield Advice(
            "Add images, not epochs.",
            f"mAP50-95 peaked at {best.map:.3f} in epoch {best.epoch} and ended at {last.map:.3f}, while the training "
            "loss went on falling. That is the sign of overfitting.",
        )


def _on_classes(outputs: Outputs) -> Iterator[Advice]:
    classes, training_boxes = outputs.classes, outputs.training_boxes
    rare = [name for name, row in classes.items() if row["boxes"] < FEW_BOXES]
    if rare and outputs.kind is not Kind.RUN:  # a run's own warnings tell of them
        yield Advice(
            "Label more images for this split.",
            f"With under {FEW_BOXES} boxes here, the AP of {console.count(len(rare), 'class')} is mostly chance: "
            f"{console.listing(rare, _MOST_NAMED)}.",
        )

    mean = outputs.metrics["map"]
    weak = [
        f"{name} ({row['map']:.3f}" + (f", {training_boxes[name]:,} in train)" if name in training_boxes else ")")
        for name, row in classes.items()
        if row["map"] < _WEAK * mean and row["boxes"] >= FEW_BOXES
    ]
    if weak:
        yield Advice(
            "Add training images of the weak classes.",
            f"Far below the mean mAP50-95 of {mean:.3f}: {console.listing(weak, _MOST_NAMED)}.",
        )

    for count, true_class, predicted in outputs.confusions:
        boxes = classes[true_class]["boxes"]
        if boxes >= FEW_BOXES and count >= max(_COMMON_CONFUSION * boxes, 3):
            yield Advice(
                f"See that {true_class} and {predicted} are labelled by one rule.",
                f"{count:,} of the {boxes:,} boxes of {true_class} are taken for {predicted}. "
                "If you need not tell them apart, merge them with --classes.",
            )
            return


def _on_labels(outputs: Outputs, subject: Subject) -> Iterator[Advice]:
    if outputs.suspects.length:
        yield Advice(
            "Go through the suspect labels.",
            "Begin with the first, correct those that are wrong, and stop where most are right.",
        )
    elif subject.weights and not outputs.files(outputs.suspects.file) and not outputs.comparison:
        is_run = outputs.kind is Kind.RUN  # whose weights know their dataset
        data, split = ((), "train") if is_run else (("--data", subject.data), subject.split)
        flags = (*subject.flags, *subject.data_flags)
        yield Advice(
            "Audit the labels.",
            f"Some of the model's mistakes may be the labels'. This lists the likeliest in {split}:",
            _command("val", "--weights", subject.weights, *data, *flags, "--task", split, "--audit"),
        )


def _on_use(outputs: Outputs, subject: Subject) -> Iterator[Advice]:
    metrics = outputs.metrics
    confidence = f"{metrics['best_f1_confidence']:g}"
    text = (
        f"F1 is best there: {metrics['pooled_precision']:.0%} of the boxes are right, "
        f"and {metrics['pooled_recall']:.0%} of the objects are found."
    )
    source = Path(outputs.images.rows[0]["image"]).parent if outputs.images.rows else ""
    words = ("--weights", subject.weights, *subject.flags, "--conf-thres", confidence, "--source", source)
    yield Advice(f"Detect at confidence {confidence}.", text, _command("detect", *words))


def _command(name: str, *words: str | Path) -> str:
    """A command to paste, or nothing if one of its words is not known."""
    return " ".join([console.command(name), *map(console.quote, words)]) if all(words) else ""
