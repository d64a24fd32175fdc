"""The words by which a path or a subset names its split."""

import re
from pathlib import Path

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
NO_SPLIT = ""


def split_in(path: Path) -> str:
    """The split that the last telling word of a path names, as in `images/val2017` or `myTrainSet`."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", str(path))
    for word in reversed(re.findall(r"[a-z]+", spaced.lower())):
        if word in SPLIT_WORDS:
            return SPLIT_WORDS[word]
    return NO_SPLIT
