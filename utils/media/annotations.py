"""Detections as a COCO dataset, which labelling tools import and --data reads."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from boxwright.utils.boxes import Detections
from boxwright.utils.errors import InputError
from boxwright.utils.media.reader import Frame
from boxwright.utils.media.sources import Source
from boxwright.utils.system import console, files

NAME = "annotations.json"


class LabelledImages(NamedTuple):
    folder: Path
    file_names: Mapping[Source, str]  # below that folder, which is how a labelling tool knows them


def labelled_images(sources: Sequence[Source], written: str) -> LabelledImages:
    """The image files among the sources, below the folder `written` as --source, or else the one that all share."""
    paths = {source: Path(source.location) for source in sources if source.kind == "image"}
    if not paths:
        raise InputError(
            "--save-json labels image files, and the source has only videos or streams",
            "Save the frames that you want labelled as images, or use --save-csv.",
        )
    if others := [source.title for source in sources if source not in paths]:
        console.warn(f"{NAME} lists image files only, and leaves out {console.listing(others, 3)}.")
    folder = Path(os.path.abspath(os.path.expanduser(written)))
    if not os.path.isdir(folder):
        folder = Path(os.path.commonpath([path.parent for path in paths.values()]))
    return LabelledImages(folder, {source: path.relative_to(folder).as_posix() for source, path in paths.items()})


class _Records:
    """The inside of a JSON list that is being written. Ids count from 1, since CVAT takes 0 for "none"."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = 0

    def add(self, record: dict[str, Any]) -> int:
        """Returns the id that it has given to the record."""
        self._count += 1
        separator = ",\n" if self._count > 1 else "\n"
        self._file.write((separator + json.dumps({"id": self._count, **record})).encode())
        return self._count


class Annotations:
    """The lists of images and boxes, which grow frame by frame."""

    def __init__(self, image_file: IO[bytes], box_file: IO[bytes], names: Mapping[Source, str]) -> None:
        self._images = _Records(image_file)
        self._boxes = _Records(box_file)
        self._file_names = names

    def add(self, frame: Frame, found: Detections) -> None:
        if frame.source not in self._file_names:
            return
        width, height = frame.size
        image_id = self._images.add({"file_name": self._file_names[frame.source], "width": width, "height": height})
        rounded = found.boxes.astype(float).round(3).tolist()
        for (x1, y1, x2, y2), number, score in zip(rounded, found.classes.tolist(), found.scores.tolist(), strict=True):
            annotation = {
                "image_id": image_id,
                "category_id": number + 1,
                "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
                "area": round((x2 - x1) * (y2 - y1), 3),
                "iscrowd": 0,
                "segmentation": [],  # CVAT makes a rectangle only if this is empty
                "score": round(score, 5),
            }
            self._boxes.add(annotation)


@contextmanager
def open_annotations(path: Path, labelled: LabelledImages, class_names: Sequence[str]) -> Iterator[Annotations]:
    """The boxes wait in a temporary file until the list of images has ended."""
    categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(class_names, 1)]
    info = {"description": f"Model-labelled by Boxwright {files.version()}", "image_folder": str(labelled.folder)}
    with files.atomic(path, required=True) as file, tempfile.TemporaryFile(dir=path.parent) as boxes:
        file.write(f'{{"info": {json.dumps(info)},\n"licenses": [],\n'.encode())
        file.write(f'"categories": {json.dumps(categories)},\n"images": ['.encode())
        yield Annotations(file, boxes, labelled.file_names)
        file.write(b'],\n"annotations": [')
        boxes.seek(0)
        shutil.copyfileobj(boxes, file)
        file.write(b"]}\n")
