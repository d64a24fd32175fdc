"""Limits and help texts that several commands share."""

from typing import Any, Literal

Optimizer = Literal["SGD", "Adam", "AdamW", "Muon"]
MAX_IMAGE_SIZE = 8192
MAX_BATCH_SIZE = 65_536

IMAGE_SIZE: dict[str, Any] = {"aliases": ("img", "img_size"), "low": 16, "high": MAX_IMAGE_SIZE}
BATCH_SIZE: dict[str, Any] = {"aliases": ("batch",), "high": MAX_BATCH_SIZE}
SHARE: dict[str, Any] = {"low": 0, "high": 1}
WORKERS = "loader processes of each rank; by default what the CPUs allow"
SKIP_BAD = "leave out images whose label files are bad, instead of refusing the dataset"
TRUST_INDEX = "open the cached dataset index without checking whether the files have changed"
METRIC_CAP = "detections that count in mAP, for each image and class; COCO's rule is 100"
EXIST_OK = "write into project/name even if it exists, instead of numbering a new folder"
