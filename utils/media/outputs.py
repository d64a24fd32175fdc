"""Writing detect.py's results, in a thread behind the model."""

import math
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import cv2

from boxwright.utils import images
from boxwright.utils.boxes import Array, Detections
from boxwright.utils.errors import Failure, InputError
from boxwright.utils.media.names import safe_names
from boxwright.utils.media.reader import BATCH_SIZE, Frame
from boxwright.utils.media.sources import Source
from boxwright.utils.options.detect import DetectOptions
from boxwright.utils.report import drawing, tables
from boxwright.utils.system import console, files

_NUMBERED = re.compile(r"_\d+$")
_CSV_HEADER = ("source", "frame", "time", "class", "confidence", "x1", "y1", "x2", "y2")


class Outputs:
    def __init__(self, config: DetectOptions, sources: Sequence[Source], names: Sequence[str]) -> None:
        self.config, self.sources, self.names = config, sources, names
        self.frame_count = self.detection_count = 0
        self.closed = False  # the user has pressed q in the window
        self._crop_folders = safe_names(names)
        self._videos: dict[Source, tuple[cv2.VideoWriter, images.Size]] = {}
        self._pending: deque[Future[None]] = deque()
        self._stack = ExitStack()
        if config.view_img:
            _require_display()
        self.folder = files.output_folder(config.project, config.name, config.exist_ok)
        inside = (source for source in sources if source.kind != "stream" and _is_inside(source.location, self.folder))
        if source := next(inside, None):
            raise InputError(
                f"it is inside the output folder {self.folder}, where results could overwrite it",
                "Give another --project or --name.",
                source.location,
            )

    def __enter__(self) -> "Outputs":
        self._remove_earlier()
        if self.config.save_txt:
            tables.write_class_names(self.folder / "labels", self.names)
        self._csv = (
            self._stack.enter_context(tables.open_csv(self.folder / "predictions.csv", _CSV_HEADER))
            if self.config.save_csv
            else None
        )
        self._stack.callback(self._close_videos)
        self._writer = self._stack.enter_context(ThreadPoolExecutor(1))
        return self

    def __exit__(self, *_: object) -> None:
        """Whatever ended the run, what was found until then is kept."""
        self._stack.close()
        if self.config.view_img:
            cv2.destroyAllWindows()
        for future in self._pending:
            future.result()

    def add(self, frame: Frame, found: Detections) -> None:
        self.frame_count += 1
        self.detection_count += len(found)
        counts = ", ".join(f"{count} {name}" for name, count in Counter(found.names).most_common())
        console.say(f"{frame.source.title}{f' frame {frame.number}' if frame.number else ''}: {counts or 'nothing'}")
        if self.config.view_img:  # windows belong to the main thread
            cv2.imshow(
                frame.source.stem if frame.number else "Boxwright",
                cv2.cvtColor(self._draw(frame, found), cv2.COLOR_RGB2BGR),
            )
            self.closed |= cv2.waitKey(1) == ord("q")
        self._pending.append(self._writer.submit(self._write, frame, found))
        while len(self._pending) > BATCH_SIZE:
            self._pending.popleft().result()

    def _draw(self, frame: Frame, found: Detections) -> Array:
        return drawing.draw(
            frame.image,
            found,
            thickness=self.config.line_thickness,
            names=not self.config.hide_labels,
            scores=not self.config.hide_conf,
        )

    def _write(self, frame: Frame, found: Detections) -> None:
        config, source = self.config, frame.source
        stem = source.stem + (f"_{frame.number}" if frame.number else "")
        size = (frame.image.shape[1], frame.image.shape[0])
        if config.save_txt:
            tables.write_labels(
                self.folder / "labels" / f"{stem}.txt", found, size, config.save_conf, corners=config.save_format == 1
            )
        moment = (frame.number, round(frame.seconds, 3)) if frame.number else (None, None)
        detections = zip(found.boxes.tolist(), found.scores, found.classes, strict=True)
        for rank, (box, score, number) in enumerate(detections, 1):
            if self._csv:
                self._csv.add([source.title, *moment, self.names[number], score, *box])
            if config.save_crop:
                crop = frame.image[math.floor(box[1]) : math.ceil(box[3]), math.floor(box[0]) : math.ceil(box[2])]
                images.write(self.folder / "crops" / self._crop_folders[number] / f"{stem}_{rank}.jpg", crop)
        if not config.nosave and frame.number:
            self._write_video(frame, self._draw(frame, found), size)
        elif not config.nosave:
            name = source.stem if source.kind == "stream" else Path(source.stem).with_name(Path(source.location).name)
            images.write(self.folder / name, self._draw(frame, found))

    def _write_video(self, frame: Frame, picture: Array, size: images.Size) -> None:
        path = self.folder / f"{frame.source.stem}.mp4"
        if frame.source not in self._videos:
            self._close_videos(keep_streams=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            # The codec keeps the rate as a fraction with 16 bits above the line, and refuses one that needs more.
            writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), float(f"{frame.rate:.4g}"), size)
            if not writer.isOpened():
                raise Failure(f"{path}: the video cannot be written. Check the folder, or add --nosave.")
            self._videos[frame.source] = writer, size
        writer, size = self._videos[frame.source]
        writer.write(cv2.cvtColor(images.resize(picture, size), cv2.COLOR_RGB2BGR))

    def _close_videos(self, keep_streams: bool = False) -> None:
        """The writer reports no error, so each file is opened again."""
        for source in [source for source in self._videos if not (keep_streams and source.kind == "stream")]:
            self._videos.pop(source)[0].release()
            if not cv2.VideoCapture(str(path := self.folder / f"{source.stem}.mp4")).grab():
                raise Failure(f"{path}: the video could not be written whole. Check the disk's free space.")

    def _remove_earlier(self) -> None:
        """Under --exist-ok, an earlier run may have left more frames and crops of these sources than this one will."""
        stems = {source.stem for source in self.sources}
        videos = {source.stem for source in self.sources if source.kind != "image"}
        tops = [self.folder / "labels"] * self.config.save_txt
        for top in [*tops, *((self.folder / "crops").glob("*") if self.config.save_crop else ())]:
            is_crop = top.parent.name == "crops"
            for file in list(top.rglob("*.jpg" if is_crop else "*.txt")):
                stem = file.relative_to(top).with_suffix("").as_posix()
                stem = _NUMBERED.sub("", stem) if is_crop else stem
                if stem in stems or _NUMBERED.sub("", stem) in videos:
                    file.unlink()


def _is_inside(path: str, folder: Path) -> bool:
    """As it is spelt or as its links lead."""
    return any(Path(full(path)).is_relative_to(full(folder)) for full in (os.path.abspath, os.path.realpath))


def _require_display() -> None:
    """Without one, OpenCV's toolkit aborts the process."""
    headless = re.search(r"GUI:\s+NONE", cv2.getBuildInformation())
    if headless or (sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))):
        raise InputError(
            "--view-img needs a display, and an OpenCV that is not headless",
            "Drop the flag, and look at the saved images.",
        )
