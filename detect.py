"""Find objects in images, videos and streams: source, then predictor, then outputs."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxwright.models.inference import loading
from boxwright.models.inference.predictor import Predictor
from boxwright.models.inference.suppression import Suppression
from boxwright.utils.data.sources.spec import load_names
from boxwright.utils.errors import InputError, suggest
from boxwright.utils.media.outputs import Outputs
from boxwright.utils.media.reader import Reader
from boxwright.utils.media.sources import find_sources
from boxwright.utils.options import cli
from boxwright.utils.options.detect import DetectOptions
from boxwright.utils.options.fields import parse
from boxwright.utils.system import console, hardware, processes
from boxwright.utils.system.processes import Stop


def class_numbers(words: Sequence[str], names: Sequence[str]) -> tuple[int, ...]:
    """The classes that --classes means."""
    numbers = {name: number for number, name in enumerate(names)}
    numbers |= {str(number): number for number in range(len(names))}
    for word in words:
        if word not in numbers:
            remedy = f"Its numbers run from 0 to {len(names) - 1}." if word.isdecimal() else suggest(word, names)
            raise InputError(f"--classes {word}: the model has no such class", remedy)
    return tuple(numbers[word] for word in words)


def open_predictor(config: DetectOptions) -> Predictor:
    suppression = Suppression(config.conf_thres, config.iou_thres, config.max_det, agnostic=config.agnostic_nms)
    predictor = loading.open_predictor(config, config.augment)
    predictor.suppression = suppression
    if config.data:
        names = load_names(config.data)
        if len(names) != len(predictor.names):
            raise InputError(
                f"it names {len(names)} classes, and the model has {len(predictor.names)}",
                "Drop --data to use the model's own names.",
                config.data,
            )
        predictor.names = names
    if config.classes:
        predictor.suppression = dataclasses.replace(suppression, classes=class_numbers(config.classes, predictor.names))
    return predictor


def run(**options: Any) -> Path:
    """Detect. The options are the flags' names. Returns the folder of the outputs."""
    config = DetectOptions(**parse(DetectOptions, options))
    sources = find_sources(config.source, skip=Path(config.project))
    stop, started = Stop(), time.perf_counter()
    with hardware.configured(hardware.select_device(config.device), hardware.cpu_count()):
        predictor = open_predictor(config)
        # Reading and writing have threads of their own, so the model waits for neither.
        with (
            stop.listening(),
            Outputs(config, sources, predictor.names) as outputs,
            Reader(sources, config.vid_stride) as reader,
        ):
            for frames in reader.batches(lambda: bool(stop.reason()) or outputs.closed):
                for frame, found in zip(frames, predictor.detect([frame.image for frame in frames]), strict=True):
                    outputs.add(frame, found)
    if stop.reason():
        raise processes.interrupted(stop.reason(), f"What was found so far is in {outputs.folder}.")
    if not outputs.frame_count:
        raise InputError(
            "nothing in it could be read",
            "Check the files that are named above.",
            sources[0].title if len(sources) == 1 else config.source,
        )
    counts = f"{console.count(outputs.detection_count, 'object')} in {console.count(outputs.frame_count, 'image')}"
    console.say(f"{counts}, in {time.perf_counter() - started:.1f} s. The results are in {outputs.folder}.")
    return outputs.folder


def main() -> None:
    cli.main(DetectOptions, run)


if __name__ == "__main__":
    main()
