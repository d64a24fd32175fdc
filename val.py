"""Measure a detector on a dataset, by COCO's rules."""

import dataclasses
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from boxwright import models, utils

console, data, report = utils.console, utils.data, utils.report

OnImage = Callable[[int, utils.Detections], None]


@torch.no_grad()
def evaluate(
    predictor: models.Predictor,
    loader: utils.data.Loader[utils.data.ValidationBatches],
    world: utils.World,
    *,
    cap: int = 100,
    loss: utils.training.Loss | None = None,
    interrupt: Callable[[], int] = lambda: 0,
    on_image: Sequence[OnImage] = (),
    timed: bool = False,
) -> utils.evaluation.Metrics | None:
    """The metrics of a split, the same on all ranks, which share its batches. None if `interrupt` cuts it short.

    With `timed`, each stage waits for the GPU, so that its milliseconds are its own. Otherwise only their sum is right.
    """
    batches, split = loader.maker, loader.maker.store.split
    scorer, id_ranks = utils.evaluation.Scorer(predictor.names, len(split), cap), split.id_ranks()
    numbers = range(world.rank, len(batches), world.size)
    loss_sums = torch.zeros((), device=predictor.device)
    clock = Stopwatch(predictor.device, waits=timed)
    stopped = 0
    with console.progress("Validating", len(numbers), unit="batch") as bar:
        for batch in loader.batches(numbers):
            if stopped := interrupt():
                break
            images = [image for (image,) in batch.sources]
            inputs = batch.inputs(predictor.device)
            clock.lap("loading")
            if loss and isinstance(predictor.network, models.Detector):
                outputs = predictor.network(inputs)
                size = inputs.shape[3], inputs.shape[2]
                loss_sums = loss_sums + torch.stack(utils.training.loss_of(loss, outputs, batch.targets, size))
                predictions = predictor.network.head.decode(outputs)
            else:
                predictions = predictor.forward(inputs)
            clock.lap("network")
            found = predictor.finish(predictions, [batches.placement(image) for image in images])
            clock.lap("suppression")
            for image, detections in zip(images, found, strict=True):
                scorer.add(
                    image, id_ranks[image], detections.boxes, detections.scores, detections.classes, split.labels(image)
                )
                for callback in on_image:
                    callback(image, detections)
            clock.lap("scoring")
            bar.update()
    if world.any(bool(stopped)):
        return None

    shares = world.gather_to_main((scorer, loss_sums.cpu()))

    def combine() -> utils.evaluation.Metrics:
        for other, _ in shares[1:]:
            scorer.absorb(other)
        metrics = scorer.metrics()
        if loss:
            terms = utils.training.LossSums(*torch.stack([sums for _, sums in shares if sums.ndim]).sum(0)).terms()
            metrics.losses = dict(zip(loss.gains, terms.tolist(), strict=True))
        clock.lap("scoring")
        metrics.milliseconds = {stage: 1000 * seconds / len(split) for stage, seconds in clock.seconds.items()}
        return metrics

    return world.decide(combine)


class Stopwatch:
    def __init__(self, device: torch.device, waits: bool) -> None:
        self.device, self.waits, self.last = device, waits, time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    def lap(self, stage: str) -> None:
        if self.waits and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self.seconds[stage] += now - self.last
        self.last = now


def write_reports(
    folder: Path,
    metrics: utils.evaluation.Metrics,
    predictor: models.Predictor,
    batches: utils.data.ValidationBatches,
    *,
    pictures: bool = True,
    every_class: bool = False,
) -> None:
    def detect(batch: utils.data.Batch) -> list[utils.Detections]:
        placements = [batches.placement(image) for (image,) in batch.sources]
        return predictor.finish(predictor.forward(batch.inputs(predictor.device)), placements)

    report.validation.show(metrics, every_class)
    report.validation.write(folder, metrics, batches)
    if pictures:
        report.validation.draw(folder, metrics, batches, detect)


def match_classes(own: Sequence[str], wanted: Sequence[str], single_class: bool) -> dict[int, int]:
    """The dataset's number for each of the model's classes that it has."""
    if single_class:
        return dict.fromkeys(range(len(own)), 0)
    numbers, numerals = models.match_names(own, wanted), list(map(str, range(len(own))))
    if len(own) == len(wanted) and own != wanted and numerals in (list(own), list(wanted)):
        console.notice("one side's classes have numbers for names, so they are matched by number.")
        return {number: number for number in range(len(own))}
    if not numbers:
        cause = (
            f"the model's classes ({console.listing(own)}) and the dataset's ({console.listing(wanted)}) share no name"
        )
        raise utils.InputError(cause, "Name them alike in the dataset's yaml, or use --single-cls.")
    if unknown := [name for number, name in enumerate(wanted) if number not in numbers.values()]:
        console.warn(f"the model does not know these classes, so their AP is 0: {console.listing(unknown, 100)}.")
    if unwanted := [name for number, name in enumerate(own) if number not in numbers]:
        console.notice(
            f"the dataset lacks these classes, so their detections are dropped: {console.listing(unwanted, 100)}."
        )
    return numbers


@contextmanager
def coco_results(path: Path, split: utils.data.Split, category_ids: dict[str, Any]) -> Iterator[OnImage]:
    """Write detections in COCO's result format as they come."""
    with utils.files.atomic(path) as file:

        def write(image: int, found: utils.Detections) -> None:
            boxes = (
                np.column_stack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
                .astype(float)
                .round(3)
                .tolist()
            )
            for box, score, name in zip(boxes, found.scores.tolist(), found.names, strict=True):
                row = {
                    "image_id": split.image_id(image),
                    "category_id": category_ids[name],
                    "bbox": box,
                    "score": round(score, 8),
                }
                file.write((b",\n" if file.tell() > 1 else b"") + json.dumps(row).encode())

        file.write(b"[")
        yield write
        file.write(b"]\n")


def label_files(folder: Path, split: utils.data.Split, names: Sequence[str], confidences: bool) -> OnImage:
    report.tables.write_class_names(folder, names)
    stems = utils.media.output_stems([split.path(image) for image in range(len(split))])
    return lambda image, found: report.tables.write_labels(
        folder / f"{stems[split.path(image)]}.txt", found, split.size(image), confidences
    )


def suppression(config: utils.config.ValOptions) -> models.Suppression:
    usual = models.Suppression() if config.task == "speed" else models.Suppression.for_metrics(config.metric_cap)
    given: dict[str, Any] = {"confidence": config.conf_thres, "iou": config.iou_thres, "max_detections": config.max_det}
    chosen = dataclasses.replace(usual, **{key: value for key, value in given.items() if value is not None})
    if config.task != "speed" and chosen.confidence > usual.confidence:
        console.notice(
            f"--conf-thres {chosen.confidence:g} cuts the curves short, so mAP is lower than at {usual.confidence:g}."
        )
    return chosen


def run(**options: Any) -> dict[str, Any]:
    """Validate. The options are the flags' names. Returns the content of `metrics.json`, and its folder as `folder`."""
    config = utils.config.ValOptions(**utils.options.parse(utils.config.ValOptions, options))
    task, world = "val" if config.task == "speed" else config.task, utils.World()
    with ExitStack() as stack:
        stack.enter_context(utils.hardware.configured(utils.hardware.select_device(config.device), world.cpus))
        predictor = models.open_predictor(config, suppression(config), config.augment)
        if not (source := config.data or predictor.network.data):
            raise utils.InputError("these weights do not say which dataset they were trained on", "Give --data.")
        single_class = config.single_cls or predictor.names == (data.SINGLE_CLASS,)
        is_new = os.path.abspath(source) != predictor.network.data
        dataset = data.load_dataset(
            source, [task], single_class=single_class, trust_index=config.trust_index, is_new=is_new
        )
        dataset.check([task], config.skip_bad)
        split = dataset.splits[task]
        predictor.rename(dataset.names, match_classes(predictor.names, dataset.names, single_class))
        console.say(f"{config.weights} at {max(predictor.size)} px on {utils.hardware.device_name(predictor.device)}")
        console.say(f"{task}: {console.count(len(split), 'image')}, {dataset.origin(task)}")

        batches = data.ValidationBatches(
            data.ImageStore(split, max(predictor.size)), predictor.letterbox(data.VALIDATION_MARGIN), config.batch_size
        )
        workers = (
            utils.hardware.default_workers(predictor.device, world.cpus) if config.workers is None else config.workers
        )
        loader = stack.enter_context(
            data.Loader(batches, data.fit_workers(workers, batches.batch_bytes), predictor.device)
        )
        folder = utils.files.output_folder(config.project, config.name, config.exist_ok)
        writers = [label_files(folder / "labels", split, dataset.names, config.save_conf)] if config.save_txt else []
        if config.save_json:
            results = folder / f"{Path(config.weights).stem}_predictions.json"
            writers.append(stack.enter_context(coco_results(results, split, dataset.category_ids(task))))
        metrics = evaluate(predictor, loader, world, cap=config.metric_cap, on_image=writers, timed=True)
        assert metrics is not None
        write_reports(folder, metrics, predictor, batches, pictures=config.task != "speed", every_class=config.verbose)
    console.say(
        "Milliseconds an image: " + ", ".join(f"{stage} {value:.1f}" for stage, value in metrics.milliseconds.items())
    )
    console.say(f"The reports are in {folder}.")
    return metrics.summary() | {"folder": folder}


def main() -> None:
    utils.cli.main(utils.config.ValOptions, run)


if __name__ == "__main__":
    main()
