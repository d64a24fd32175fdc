"""COCO JSON: one file for a whole split. It is parsed once, into flat arrays in the cache."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.data import cache
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import json_text, shapes
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import BAD_LABEL, CROWD, REGULAR, Box, Entry, Finding, checked_names, id_order
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import text

Item = dict[str, Any]  # an image, a category or an annotation

MAX_BYTES = 4_000_000_000
_CACHE_VERSION = 4
_USED_KEYS = frozenset(
    {"images", "annotations", "categories", "id", "file_name", "coco_url", "width", "height", "name", "supercategory"}
    | {"image_id", "category_id", "bbox", "area", "iscrowd", "rotation", "degrees", "info", "image_folder"}
)
_BOX_COLUMNS = ("category", "x", "y", "width", "height", "flag", "area", "rotation", "line")
_EXPORT = "Export the labels again, as COCO JSON."


class Annotations:
    """The content of one COCO file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        cached = cache.folder() / "index" / f"coco{_CACHE_VERSION}-{cache.stamp([str(path)])}.bin"

        def build() -> None:
            cache.write_arrays(cached, *_convert(_parse(path)))

        with blame(path):
            meta, self.arrays = cache.obtain_arrays(cached, build)
        self.categories: list[Item] = meta["categories"]  # id, name and is_parent, in the order of the ids
        self.strays: list[str] = meta["strays"]  # annotations of images that are not listed
        self.image_folder: str = meta["image_folder"]

    def entries(self) -> Iterator[Entry | Finding]:
        for stray in self.strays:
            yield Finding("no_image", str(self.path), detail=stray)
        for position, line in enumerate(self.arrays["images"].tobytes().splitlines()):
            file_name, image_id, width, height, faults = json.loads(line)
            for fault in faults:
                yield Finding(BAD_LABEL, str(self.path), detail=f"{file_name}: {fault}. {_EXPORT}")
            if not faults:
                yield Entry(
                    file_name, boxes=self._boxes(position), stated_size=(width, height), id=json.dumps(image_id)
                )

    def _boxes(self, position: int) -> list[Box]:
        start, end = self.arrays["starts"][position : position + 2]
        boxes = []
        for category, x, y, width, height, flag, area, rotation, line in self.arrays["boxes"][start:end].tolist():
            name = self.categories[int(category)]["name"]
            boxes.append(Box(name, x, y, x + width, y + height, int(flag), area, int(line), rotation))
        return boxes


def read(path: Path) -> Iterator[Entry | Finding]:
    return Annotations(path).entries()


def categories(path: Path) -> dict[str, Any]:
    """The id of each class. Roboflow adds a parent of all categories, which has no boxes and is no class."""
    return {category["name"]: category["id"] for category in Annotations(path).categories if not category["is_parent"]}


def image_folder(path: Path) -> str:
    """detect.py notes the folder of its source."""
    return Annotations(path).image_folder


def files_for(folder: Path) -> list[Path]:
    """Where Roboflow, the official layout and CVAT keep the annotations of a folder of images."""
    official_name = Path("annotations", f"instances_{folder.name}.json")
    files = [folder / "_annotations.coco.json", folder.parent / official_name]
    has_label_files = any(os.path.isdir(twin) for twin in paths.twin_label_folders(folder))
    if not has_label_files:
        files.append(folder.parent.parent / official_name)
    return files


def _parse(path: Path) -> dict[str, list[Item]]:
    source = text.read_bytes(path, MAX_BYTES)
    content = json_text.parse(source, _EXPORT, _slim)
    if not isinstance(content, dict):
        cause = "it has no 'images' and 'categories': it may be a list of detections, or of Label Studio's tasks"
        raise InputError(cause, _EXPORT)
    content.setdefault("annotations", [])
    for key in ("images", "categories", "annotations"):
        items = content.get(key)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise InputError(f"it has no list of '{key}'", _EXPORT)
    lines = json_text.lines_of_key(source, "category_id", len(content["annotations"]))
    for annotation, line in zip(content["annotations"], lines, strict=True):
        annotation["line"] = line
    return content


def _slim(item: Item) -> Item:
    """Drop outlines as they are parsed: they are nine tenths of a file, and several times that as Python objects."""
    if "image_id" in item and not item.get("bbox"):
        item["bbox"] = _box_around_outlines(item)
    elif "image_id" in item and isinstance(item.get("attributes"), dict):  # CVAT's
        item["degrees"] = item["attributes"].get("rotation", 0)
    for key in ("id", "image_id", "category_id"):
        if isinstance(item.get(key), float) and item[key].is_integer():  # as data frames export them
            item[key] = int(item[key])
    return {key: value for key, value in item.items() if key in _USED_KEYS}


def _box_around_outlines(annotation: Item) -> list[float] | None:
    try:
        xs = [x for outline in annotation["segmentation"] for x in outline[0::2]]
        ys = [y for outline in annotation["segmentation"] for y in outline[1::2]]
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (KeyError, TypeError, ValueError):
        return None


def _convert(content: dict[str, list[Item]]) -> tuple[dict[str, Any], dict[str, Array]]:
    """What the cache keeps: the categories, a line of JSON an image, and the boxes, grouped by image."""
    images, categories, annotations = _sorted_images(content), _sorted_categories(content), content["annotations"]
    image_positions = {str(image["id"]): position for position, image in enumerate(images)}
    category_positions = {str(category["id"]): position for position, category in enumerate(categories)}

    no_image = len(images)  # sorts behind every image
    rows = np.zeros((len(annotations), len(_BOX_COLUMNS)))
    owners = np.full(len(annotations), no_image)
    faults: dict[int, list[str]] = defaultdict(list)
    strays = []
    for number, annotation in enumerate(annotations):
        title = f"annotation {annotation.get('id', number)}"
        owner = image_positions.get(str(annotation.get("image_id")))
        if owner is None:
            strays.append(f"{title} names image {annotation.get('image_id')}, which is not listed")
            continue
        try:
            rows[number] = _box_row(annotation, category_positions)
            owners[number] = owner
        except InputError as error:
            faults[owner].append(f"{title} {error.cause}")

    lines = []
    for position, image in enumerate(images):
        width, height = shapes.side(image.get("width")), shapes.side(image.get("height"))
        lines.append(json.dumps([image["file_name"], image["id"], width, height, faults.get(position, [])]))
    used_categories = set(rows[owners != no_image, _BOX_COLUMNS.index("category")].tolist())
    by_image = np.argsort(owners, kind="stable")
    arrays: dict[str, Array] = {
        "images": np.frombuffer("\n".join(lines).encode(), np.uint8),
        "boxes": rows[by_image],
        "starts": np.searchsorted(owners[by_image], np.arange(len(images) + 1)),
    }
    described = _describe(categories, used_categories)
    return {"categories": described, "strays": strays, "image_folder": _stated_folder(content.get("info"))}, arrays


def _stated_folder(info: object) -> str:
    folder = info.get("image_folder") if isinstance(info, dict) else None
    return folder if isinstance(folder, str) else ""


def _box_row(annotation: Item, category_positions: dict[str, int]) -> tuple[float, ...]:
    """An annotation as `_BOX_COLUMNS`."""
    category = category_positions.get(str(annotation.get("category_id")))
    if category is None:
        raise InputError(f"names category {annotation.get('category_id')}, which is not listed")
    box = [shapes.number(value) for value in annotation["bbox"]] if isinstance(annotation.get("bbox"), list) else []
    if len(box) != 4 or not math.isfinite(sum(box)):
        raise InputError("has no bbox of four numbers")
    flag = CROWD if shapes.number(annotation.get("iscrowd")) > 0 else REGULAR
    area = shapes.number(annotation.get("area"))
    rotation = shapes.number(annotation.get("degrees", 0))
    return category, *box, flag, area if area > 0 else math.nan, rotation, annotation["line"]


def _sorted_images(content: dict[str, list[Item]]) -> list[Item]:
    for image in content["images"]:
        image.setdefault("file_name", image.get("coco_url"))
    _check_identities(content["images"], "image", "file_name")
    return sorted(content["images"], key=lambda image: image["file_name"])


def _sorted_categories(content: dict[str, list[Item]]) -> list[Item]:
    def by_id(category: Item) -> tuple[bool, int | str]:
        identifier = category["id"]
        return id_order(int(identifier) if str(identifier).isdecimal() else identifier)

    _check_identities(content["categories"], "category", "name")
    # Roboflow's parent category often has the name of its only child.
    checked_names([category["name"] for category in content["categories"]], may_repeat=True)
    return sorted(content["categories"], key=by_id)


def _check_identities(items: list[Item], what: str, name_key: str) -> None:
    """Each item needs an id of its own, and a name, which is made plain text."""
    seen = set()
    for number, item in enumerate(items, 1):
        if not isinstance(item.get("id"), int | str) or not isinstance(item.get(name_key), str | int):
            raise InputError(f"{what} number {number} lacks its 'id' or its '{name_key}'", _EXPORT)
        if str(item["id"]) in seen:
            remedy = "Give each its own id: merged files often repeat them."
            raise InputError(f"the {what} id {item['id']} is used twice", remedy)
        seen.add(str(item["id"]))
        item[name_key] = str(item[name_key]).strip().replace("\0", "")


def _describe(categories: list[Item], used: set[float]) -> list[Item]:
    """Each category's id and name, and whether it is only the parent of others."""
    mentions = Counter(str(category.get("supercategory")) for category in categories if category.get("supercategory"))
    described = []
    for position, category in enumerate(categories):
        name = category["name"]
        own_mentions = 1 if category.get("supercategory") == name else 0
        is_parent = position not in used and mentions[name] > own_mentions
        described.append({"id": category["id"], "name": text.normal(name), "is_parent": is_parent})
    return described


FORMAT = WholeSplitFormat(
    "COCO",
    ".json",
    read,
    signature=rb'"images"\s*:\s*\[|"category_id"|"file_name"',
    ignored_prefixes=("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_"),
    categories=categories,
    files_for=files_for,
    image_folder=image_folder,
)
