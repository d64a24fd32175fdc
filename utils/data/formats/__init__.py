"""One reader for each format of labels."""

from . import coco, darknet, voc, yolo

__all__ = ["coco", "darknet", "voc", "yolo"]
