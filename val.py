"""Measure a detector on a dataset: its mAP by COCO's rules, then the mistakes of detect.py, then the reports."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from boxwright.models.inference.class_matching import match_classes
from boxwright.models.inference.detect_pass import DetectPass
from boxwright.models.inference.evaluation import measure_map, open_loader
from boxwright.models.inference.loading import open_predictor
from boxwright.models.inference.suppression import Suppression
from boxwright.utils.data.dataset import SINGLE_CLASS, DataChoice, Dataset, load_dataset
from boxwright.utils.errors import InputError
from boxwright.utils.media.split_outputs import OnImage, coco_results, label_files
from boxwright.utils.options import cli
from boxwright.utils.options.fields import parse
from boxwright.utils.options.val import ValOptions
from boxwright.utils.report import validation
from boxwright.utils.system import console, files, hardware, interrupts, ownership
from boxwright.utils.system.dist import World


def run(**options: Any) -> dict[str, Any]:
    """Validate. The options are the flags' names. Returns the content of `metrics.json`, and its folder as `folder`."""
    config = ValOptions(**parse(ValOptions, options))
    world = World()
    device = hardware.select_device(config.device)
    with interrupts.unwinding("The reports are incomplete."), hardware.configured(device, world.cpus):
        predictor = open_predictor(config, config.augment)
        single_class = config.single_cls or predictor.names == (SINGLE_CLASS,)
        dataset = open_dataset(config, predictor.network.trained_on, single_class)
        split = dataset.splits[config.split]
        class_numbers = match_classes(predictor.names, dataset.names, split, single_class)
        console.say(f"{config.weights} at {predictor.framing}, on {hardware.device_name(device)}")
        console.say(f"{config.split}: {console.count(len(split), 'image')}, {dataset.origin(config.split)}")
        folder = files.output_folder(config.project, config.name, config.exist_ok, writes=ownership.VALIDATION_FILES)

        for_map = predictor.renamed(dataset.names, class_numbers)
        for_map.suppression = map_suppression(config)
        with (
            open_loader(predictor, split, config.batch_size, config.workers, world) as loader,
            open_writers(config, dataset, folder) as writers,
        ):
            metrics = measure_map(for_map, loader, world, cap=config.metric_cap, on_image=writers, timed=True)
        assert metrics is not None

        detect_pass = DetectPass(predictor, split, config.batch_size, detect_suppression(config))
        detect_pass.rename(dataset.names, class_numbers)
        metrics.mistakes = detect_pass.count_mistakes(world)

        detect = None if config.task == "speed" else detect_pass.detections
        validation.report(folder, metrics, loader.maker, detect, every_class=config.verbose)
    stages = ", ".join(f"{stage} {value:.1f}" for stage, value in metrics.milliseconds.items())
    console.say(f"Milliseconds an image: {stages}")
    console.say(f"The reports are in {folder}.")
    return metrics.summary() | {"folder": folder}


def map_suppression(config: ValOptions) -> Suppression:
    """The NMS that mAP is measured with."""
    if config.task == "speed":
        return with_flags(Suppression(), config)
    usual = Suppression.for_metrics(config.metric_cap)
    chosen = with_flags(usual, config)
    if chosen.confidence > usual.confidence:
        console.notice(
            f"--conf-thres {chosen.confidence:g} leaves detections out, so mAP is lower than at {usual.confidence:g}."
        )
    return chosen


def detect_suppression(config: ValOptions) -> Suppression:
    """The NMS of detect.py with the same flags. A low --conf-thres is meant for mAP, and would bury the pictures."""
    usual = Suppression()
    chosen = with_flags(usual, config)
    return dataclasses.replace(chosen, confidence=max(chosen.confidence, usual.confidence))


def with_flags(usual: Suppression, config: ValOptions) -> Suppression:
    flags: dict[str, Any] = {"confidence": config.conf_thres, "iou": config.iou_thres, "max_detections": config.max_det}
    given = {key: value for key, value in flags.items() if value is not None}
    return dataclasses.replace(usual, **given)


def open_dataset(config: ValOptions, trained_on: DataChoice, single_class: bool) -> Dataset:
    source = config.data or trained_on.data
    if not source:
        raise InputError("these weights do not say which dataset they were trained on", "Give --data.")
    needed = [config.split]
    is_new = os.path.abspath(source) != trained_on.data
    dataset = load_dataset(
        source,
        needed,
        classes=config.classes or (() if is_new else trained_on.classes),
        holdout=trained_on.holdout,
        single_class=single_class,
        trust_index=config.trust_index,
        is_new=is_new,
    )
    dataset.check(needed, config.skip_bad)
    return dataset


@contextmanager
def open_writers(config: ValOptions, dataset: Dataset, folder: Path) -> Iterator[list[OnImage]]:
    """What --save-txt and --save-json do with each image's detections."""
    split = dataset.splits[config.split]
    writers = []
    with ExitStack() as stack:
        if config.save_txt:
            writers.append(label_files(folder / "labels", split, dataset.names, config.save_conf))
        if config.save_json:
            path = folder / f"{Path(config.weights).stem}_predictions.json"
            writers.append(stack.enter_context(coco_results(path, split, dataset.category_ids(config.split))))
        yield writers


def main() -> None:
    cli.main(ValOptions, run)


if __name__ == "__main__":
    main()
