"""Measure a detector on a dataset, by COCO's rules."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from boxwright.models.detector import Detector
from boxwright.models.inference.loading import open_predictor
from boxwright.models.inference.predictor import Predictor
from boxwright.models.inference.suppression import Suppression
from boxwright.models.weights import match_names
from boxwright.utils.boxes import Detections
from boxwright.utils.data.dataset import SINGLE_CLASS, load_dataset
from boxwright.utils.data.samples.batches import VALIDATION_MARGIN, Batch, ValidationBatches
from boxwright.utils.data.samples.image_cache import ImageStore
from boxwright.utils.data.samples.loader import Loader, fit_workers
from boxwright.utils.errors import InputError
from boxwright.utils.evaluation.metrics import Metrics, Scorer
from boxwright.utils.media.split_outputs import OnImage, coco_results, label_files
from boxwright.utils.options import cli
from boxwright.utils.options.fields import parse
from boxwright.utils.options.val import ValOptions
from boxwright.utils.report import validation
from boxwright.utils.system import console, files, hardware
from boxwright.utils.system.dist import World
from boxwright.utils.training.loss import Loss, LossSums, loss_of


@torch.no_grad()
def evaluate(
    predictor: Predictor,
    loader: Loader[ValidationBatches],
    world: World,
    *,
    cap: int = 100,
    loss: Loss | None = None,
    interrupt: Callable[[], int] = lambda: 0,
    on_image: Sequence[OnImage] = (),
    timed: bool = False,
) -> Metrics | None:
    """The metrics of a split, the same on all ranks, which share its batches. None if `interrupt` cuts it short.

    With `timed`, each stage waits for the GPU, so that its milliseconds are its own. Otherwise only their sum is right.
    """
    batches, split = loader.maker, loader.maker.store.split
    scorer, id_ranks = Scorer(predictor.names, len(split), cap), split.id_ranks()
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
            if loss and isinstance(predictor.network, Detector):
                outputs = predictor.network(inputs)
                size = inputs.shape[3], inputs.shape[2]
                loss_sums = loss_sums + torch.stack(loss_of(loss, outputs, batch.targets, size))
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

    def combine() -> Metrics:
        for other, _ in shares[1:]:
            scorer.absorb(other)
        metrics = scorer.metrics()
        if loss:
            terms = LossSums(*torch.stack([sums for _, sums in shares if sums.ndim]).sum(0)).terms()
            metrics.losses = dict(zip(loss.weights, terms.tolist(), strict=True))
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
    metrics: Metrics,
    predictor: Predictor,
    batches: ValidationBatches,
    *,
    pictures: bool = True,
    every_class: bool = False,
) -> None:
    def detect(batch: Batch) -> list[Detections]:
        placements = [batches.placement(image) for (image,) in batch.sources]
        return predictor.finish(predictor.forward(batch.inputs(predictor.device)), placements)

    validation.show(metrics, every_class)
    validation.write(folder, metrics, batches)
    if pictures:
        validation.draw(folder, metrics, batches, detect)


def match_classes(own: Sequence[str], wanted: Sequence[str], single_class: bool) -> dict[int, int]:
    """The dataset's number for each of the model's classes that it has."""
    if single_class:
        return dict.fromkeys(range(len(own)), 0)
    numbers, numerals = match_names(own, wanted), list(map(str, range(len(own))))
    if len(own) == len(wanted) and own != wanted and numerals in (list(own), list(wanted)):
        console.notice("one side's classes have numbers for names, so they are matched by number.")
        return {number: number for number in range(len(own))}
    if not numbers:
        cause = (
            f"the model's classes ({console.listing(own)}) and the dataset's ({console.listing(wanted)}) share no name"
        )
        raise InputError(cause, "Name them alike in the dataset's yaml, or use --single-cls.")
    if unknown := [name for number, name in enumerate(wanted) if number not in numbers.values()]:
        console.warn(f"the model does not know these classes, so their AP is 0: {console.listing(unknown, 100)}.")
    if unwanted := [name for number, name in enumerate(own) if number not in numbers]:
        console.notice(
            f"the dataset lacks these classes, so their detections are dropped: {console.listing(unwanted, 100)}."
        )
    return numbers


def suppression(config: ValOptions) -> Suppression:
    usual = Suppression() if config.task == "speed" else Suppression.for_metrics(config.metric_cap)
    given: dict[str, Any] = {"confidence": config.conf_thres, "iou": config.iou_thres, "max_detections": config.max_det}
    chosen = dataclasses.replace(usual, **{key: value for key, value in given.items() if value is not None})
    if config.task != "speed" and chosen.confidence > usual.confidence:
        console.notice(
            f"--conf-thres {chosen.confidence:g} cuts the curves short, so mAP is lower than at {usual.confidence:g}."
        )
    return chosen


def run(**options: Any) -> dict[str, Any]:
    """Validate. The options are the flags' names. Returns the content of `metrics.json`, and its folder as `folder`."""
    config = ValOptions(**parse(ValOptions, options))
    task, world = "val" if config.task == "speed" else config.task, World()
    with ExitStack() as stack:
        stack.enter_context(hardware.configured(hardware.select_device(config.device), world.cpus))
        predictor = open_predictor(config, config.augment)
        predictor.suppression = suppression(config)
        if not (source := config.data or predictor.network.data):
            raise InputError("these weights do not say which dataset they were trained on", "Give --data.")
        single_class = config.single_cls or predictor.names == (SINGLE_CLASS,)
        is_new = os.path.abspath(source) != predictor.network.data
        dataset = load_dataset(source, [task], single_class=single_class, trust_index=config.trust_index, is_new=is_new)
        dataset.check([task], config.skip_bad)
        split = dataset.splits[task]
        predictor.rename(dataset.names, match_classes(predictor.names, dataset.names, single_class))
        console.say(f"{config.weights} at {max(predictor.size)} px on {hardware.device_name(predictor.device)}")
        console.say(f"{task}: {console.count(len(split), 'image')}, {dataset.origin(task)}")

        batches = ValidationBatches(
            ImageStore(split, max(predictor.size)), predictor.letterbox(VALIDATION_MARGIN), config.batch_size
        )
        workers = hardware.default_workers(predictor.device, world.cpus) if config.workers is None else config.workers
        loader = stack.enter_context(Loader(batches, fit_workers(workers, batches.batch_bytes), predictor.device))
        folder = files.output_folder(config.project, config.name, config.exist_ok)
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
    cli.main(ValOptions, run)


if __name__ == "__main__":
    main()
