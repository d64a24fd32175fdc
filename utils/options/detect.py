"""The options of detect.py."""

from dataclasses import dataclass
from typing import Literal

from boxwright.utils.errors import InputError
from boxwright.utils.options.detection import DetectionOptions
from boxwright.utils.options.fields import option
from boxwright.utils.options.model import PredictOptions


@dataclass(frozen=True)
class DetectOptions(DetectionOptions, PredictOptions):
    """Find objects in images, videos and streams."""

    source: str = option("", "an image, video, folder, glob, list file, webcam number or stream address", "Source")
    data: str = option("", "a dataset or .names file whose class names replace the model's", "Source")
    view_img: bool = option(False, "show the results in a window, as --show does; space pauses and q stops", "Output")
    save_format: Literal[0, 1] = option(0, "rows of --save-txt hold centre and size (0) or corners (1)", "Output")
    save_csv: bool = option(False, "write all detections to predictions.csv", "Output")
    save_json: bool = option(False, "write annotations.json, a COCO dataset for labelling tools and --data", "Output")
    save_crop: bool = option(False, "write each detection as an image under crops/", "Output")
    nosave: bool = option(False, "write no drawn images or videos", "Output")
    line_thickness: int | None = option(
        None, "width of drawn lines in pixels; by default it suits the image and the box", "Output", low=1, high=100
    )
    hide_labels: bool = option(False, "draw boxes without text", "Output")
    hide_conf: bool = option(False, "draw class names without confidences", "Output")
    project: str = option("runs/detect", "folder of the output folders", "Output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.source:
            raise InputError("no --source given", "Name an image, a video, a folder or a stream.")
        if self.save_format and not self.save_txt:
            raise InputError("--save-format chooses the rows of --save-txt", "Add --save-txt.")
