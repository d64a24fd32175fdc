"""COCO JSON: one file for a whole split. It is parsed once, into flat arrays in the cache."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.data import cache
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.record import BAD_LABEL, CROWD, REGULAR, Box, Entry, Finding
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import text

MAX_BYTES = 4_000_000_000
_USED_KEYS = frozenset(
    {"images", "annotations", "categories", "id", "file_name", "coco_url", "width", "height", "name", "supercategory"}
    | {"image_id", "category_id", "bbox", "area", "iscrowd"}
)
_EXPORT = "Export the labels again, as COCO JSON."


class Annotations:
    """The content of one COCO file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        entry = cache.folder() / "index" / f"coco-{cache.stamp([str(path)])}.bin"
        with blame(path):
            cache.obtain(entry, cache.holds_arrays, lambda: cache.write_arrays(entry, *_convert(_parse(path))))
        meta, self.arrays = cache.map_arrays(entry)
        self.categories: list[dict[str, Any]] = meta["categories"]  # id, name and is_parent, in the order of the ids
        self.strays: list[str] = meta["strays"]

    def entries(self, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
        locate = paths.ImageLocator([*self._image_folders(), *roots])
        yield from (Finding("no_image", str(self.path), 0, stray) for stray in self.strays)
        for position, line in enumerate(self.arrays["images"].tobytes().splitlines()):
            file_name, image_id, width, height, faults = json.loads(line)
            yield from (Finding(BAD_LABEL, str(self.path), 0, f"{file_name}: {fault}. {_EXPORT}") for fault in faults)
            if not faults:
                start, end = self.arrays["starts"][position : position + 2]
                rows = self.arrays["boxes"][start:end].tolist()
                boxes = [
                    Box(self.categories[int(c)]["name"], x, y, x + w, y + h, int(flag), area)
                    for c, x, y, w, h, flag, area in rows
                ]
                yield Entry(locate(file_name)[0], str(self.path), boxes, (width, height), json.dumps(image_id))

    def _image_folders(self) -> list[Path]:
        """Where the official layout, YOLOv5's, CVAT's and Roboflow's keep the images of this file."""
        split = self.path.stem.removeprefix("instances_")
        bases = self.path.parent, self.path.parent.parent
        return [
            base / inner
            for inner in (split, f"images/{split}", f"{split}/images", "", "images", "data")
            for base in bases
        ]


def _parse(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text.read_bytes(path, MAX_BYTES), object_hook=_slim)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"not valid JSON: {getattr(error, 'msg', error)}", _EXPORT, line=getattr(error, "lineno", 0)
        ) from None
    for key in ("images", "categories", "annotations"):
        items = content.get(key, [] if key == "annotations" else None) if isinstance(content, dict) else None
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InputError(f"it has no list of '{key}'", _EXPORT)
    return dict(content)


def _slim(item: dict[str, Any]) -> dict[str, Any]:
    """Drop outlines as they are parsed: they are nine tenths of a file, and several times that as Python objects."""
    if "image_id" in item and not item.get("bbox"):
        try:
            xs, ys = ([value for outline in item["segmentation"] for value in outline[axis::2]] for axis in (0, 1))
            item["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
        except (KeyError, TypeError, ValueError):
            item["bbox"] = None
    for key in ("id", "image_id", "category_id"):
        if isinstance(item.get(key), float) and item[key].is_integer():  # as data frames export them
            item[key] = int(item[key])
    return {key: value for key, value in item.items() if key in _USED_KEYS}


def _convert(content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The categories, a line of JSON an image, and the boxes as rows of (category, x, y, w, h, flag, area)."""
    for image in content["images"]:
        image.setdefault("file_name", image.get("coco_url"))
    images = sorted(_identified(content["images"], "file_name", "image"), key=lambda image: image["file_name"])
    categories = sorted(
        _identified(content["categories"], "name", "category"),
        key=lambda item: id_order(int(item["id"]) if str(item["id"]).isdecimal() else item["id"]),
    )
    image_at, category_at = ({str(item["id"]): at for at, item in enumerate(items)} for items in (images, categories))
    annotations = content.get("annotations", [])
    rows, owners = np.zeros((len(annotations), 7)), np.full(len(annotations), len(images))
    faults: dict[int, list[str]] = {}
    strays = []
    for at, item in enumerate(annotations):
        label = f"annotation {item.get('id', at)}"
        if (owner := image_at.get(str(item.get("image_id")))) is None:
            strays.append(f"{label} names image {item.get('image_id')}, which is not listed")
        elif (category := category_at.get(str(item.get("category_id")))) is None:
            faults.setdefault(owner, []).append(
                f"{label} names category {item.get('category_id')}, which is not listed"
            )
        elif (
            not isinstance(item["bbox"], list)
            or len(box := list(map(_number, item["bbox"]))) != 4
            or not math.isfinite(sum(box))
        ):
            faults.setdefault(owner, []).append(f"{label} has no bbox of four numbers")
        else:
            area, flag = _number(item.get("area")), CROWD if _number(item.get("iscrowd")) > 0 else REGULAR
            rows[at], owners[at] = (category, *box, flag, area if area > 0 else math.nan), owner

    order = np.argsort(owners, kind="stable")
    lines = (
        json.dumps(
            [image["file_name"], image["id"], _side(image.get("width")), _side(image.get("height")), faults.get(at, [])]
        )
        for at, image in enumerate(images)
    )
    used = set(rows[owners < len(images), 0].tolist())
    described = [
        {
            "id": item["id"],
            "name": text.normal(item["name"]),
            "is_parent": at not in used and _has_children(item, categories),
        }
        for at, item in enumerate(categories)
    ]
    return {"categories": described, "strays": strays}, {
        "images": np.frombuffer("\n".join(lines).encode(), np.uint8),
        "boxes": rows[order],
        "starts": np.searchsorted(owners[order], np.arange(len(images) + 1)),
    }


def id_order(identifier: int | float | str) -> tuple[bool, int | float | str]:
    """A sort key for ids, which may be numbers or text."""
    return isinstance(identifier, str), identifier


def _identified(items: list[dict[str, Any]], text_key: str, what: str) -> list[dict[str, Any]]:
    seen = set()
    for at, item in enumerate(items):
        if not isinstance(item.get("id"), int | str) or not isinstance(item.get(text_key), str | int):
            raise InputError(f"{what} number {at + 1} lacks its 'id' or its '{text_key}'", _EXPORT)
        if str(item["id"]) in seen:
            raise InputError(
                f"the {what} id {item['id']} is used twice", "Give each its own id: merged files often repeat them."
            )
        seen.add(str(item["id"]))
        item[text_key] = str(item[text_key]).strip().replace("\0", "")
    return items


def _has_children(category: dict[str, Any], categories: list[dict[str, Any]]) -> bool:
    return any(other is not category and other.get("supercategory") == category["name"] for other in categories)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _side(value: Any) -> int:
    return round(_number(value)) if math.isfinite(_number(value)) else 0
