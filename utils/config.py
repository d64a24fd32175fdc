"""The options of the four commands. None stands for a choice that is made when the data and the device are known."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from .errors import InputError
from .options import option

Optimizer = Literal["SGD", "Adam", "AdamW", "Muon"]
MAX_IMAGE_SIZE = 8192

_IMAGE_SIZE: dict[str, Any] = {"aliases": ("img", "img_size"), "low": 16, "high": MAX_IMAGE_SIZE}
_SHARE: dict[str, Any] = {"low": 0, "high": 1}
_WORKERS = "loader processes of each rank; by default what the CPUs allow"
_SKIP_BAD = "leave out images whose label files are bad, instead of refusing the dataset"
_TRUST_INDEX = "open the cached dataset index without checking whether the files have changed"
_METRIC_CAP = "detections that count in mAP, for each image and class; COCO's rule is 100"
_EXIST_OK = "write into project/name even if it exists, instead of numbering a new folder"


@dataclass(frozen=True)
class TrainOptions:
    """Train a detector, or search for the hyperparameters that train it best."""

    RETIRED: ClassVar[dict[str, str]] = {
        "--quad": "Use a larger --imgsz with --multi-scale instead.",
        "--bucket": "Put --project on a shared folder, or copy the run folder with your own tool.",
        "--entity": "Log to a tracking service from the on_epoch callback of train.run().",
        "--upload_dataset": "Upload the dataset with your tracking service's own tool.",
        "--bbox_interval": "Pictures of predictions are written to the run folder when training ends.",
        "--artifact_alias": "Download the dataset with your tracking service's own tool, and give it as --data.",
        "--resume_evolve": "Use --evolve with --resume.",
        "--evolve_population": "Give your best hyp file as --hyp: it becomes trial 0.",
    }

    data: str = option("demo.yaml", "a dataset yaml, a Darknet .data file or a dataset's folder", "Data")
    imgsz: int | None = option(
        None, "long side of the images, in pixels: 640, or 128 on the demo set", "Data", fixed=True, **_IMAGE_SIZE
    )
    cache: Literal["auto", "ram", "disk", "off"] = option(
        "auto",
        "where shrunk images are kept; auto is ram if they fit, else disk if that is less to read",
        "Data",
        bare="ram",
    )
    rect: bool = option(False, "batch images of like shape with little padding; no mosaic", "Data", fixed=True)
    multi_scale: bool = option(False, "draw each batch at 0.5 to 1.5 times the image size", "Data", fixed=True)
    image_weights: bool = option(False, "draw images of the classes with low AP more often", "Data", fixed=True)
    single_cls: bool = option(False, "treat all classes as one", "Data", fixed=True)
    fraction: float = option(
        1.0, "share of the training images to use; with --evolve, of val too", "Data", fixed=True, low=1e-6, high=1
    )
    check: bool = option(False, "report on the dataset and stop before training", "Data")
    skip_bad: bool = option(False, _SKIP_BAD, "Data")
    trust_index: bool = option(False, _TRUST_INDEX, "Data")

    weights: str = option("", "weights to start from; '' is from scratch", "Model", fixed=True)
    cfg: str = option(
        "", "a model yaml or Darknet cfg; by default that of --weights, else yolov8n.yaml", "Model", fixed=True
    )
    freeze: tuple[int, ...] = option(
        (), "one number freezes that many first layers; several freeze those layers", "Model", fixed=True, low=0
    )
    noautoanchor: bool = option(False, "keep the model's anchors even if they fit the boxes badly", "Model", fixed=True)

    epochs: int | None = option(None, "passes over the data: 100, or 5 on the demo set", "Training", low=1)
    batch_size: int | None = option(
        None,
        "images a batch over all ranks; -1 fits memory; by default the recipe's choice",
        "Training",
        aliases=("batch",),
        low=-1,
    )
    hyp: str | dict[str, Any] = option(
        "", "a hyp file; by default the packaged one that suits the run", "Training", fixed=True
    )
    set: tuple[str, ...] = option((), "hyp values that replace the file's", "Training", fixed=True, metavar="KEY=VALUE")
    optimizer: Optimizer | None = option(
        None, "replaces the recipe's, with a learning rate that suits it unless you gave one", "Training", fixed=True
    )
    cos_lr: bool = option(False, "lower the learning rate along a cosine instead of a line", "Training", fixed=True)
    label_smoothing: float | None = option(
        None, "move class targets this far towards one half", "Training", fixed=True, **_SHARE
    )
    patience: int = option(100, "stop after this many epochs without better fitness; 0 never stops", "Training", low=0)
    seed: int = option(
        0,
        "decides the initial weights, the order of images and their augmentation",
        "Training",
        fixed=True,
        low=0,
        high=2**32 - 1,
    )
    evolve: int | None = option(
        None, "search for better hyperparameters with this many trainings", "Training", bare=300, low=1
    )
    search_space: str = option(
        "",
        "the genes that --evolve changes and their ranges; by default search-space.yaml",
        "Training",
        fixed=True,
        metavar="FILE",
    )

    device: str = option("", "cpu, mps, or GPUs such as 0 or 0,1; by default the best single device", "Hardware")
    workers: int | None = option(None, _WORKERS, "Hardware", low=0, high=256)
    amp: Literal["auto", "fp16", "bf16", "off"] = option(
        "auto", "mixed precision; auto is fp16 on CUDA and bf16 on CPUs where it is fast", "Hardware"
    )
    sync_bn: bool = option(False, "take BatchNorm's statistics over all ranks", "Hardware", aliases=("sync",))
    graphs: Literal["auto", "on", "off"] = option(
        "auto", "replay each step as a CUDA graph; auto is off until that is proven on a GPU", "Hardware"
    )
    compile: bool = option(False, "compile the network and the loss with torch.compile", "Hardware")
    deterministic: bool = option(False, "use only GPU kernels that repeat exactly; CPUs always do", "Hardware")
    nan_to_zero: bool = option(False, "replace NaN in gradients by zero instead of skipping the step", "Hardware")

    resume: str = option(
        "",
        "go on with the newest run, or with a run folder or last.pt; auto also starts project/name if it is new",
        "Run",
        bare="latest",
        metavar="PATH|auto",
    )
    time: float | None = option(
        None, "checkpoint and stop after this many hours of this launch", "Run", low=0, metavar="HOURS"
    )
    options: str = option("", "a yaml of options, such as a run's opt.yaml; flags override it", "Run", metavar="FILE")
    project: str = option("", "folder of the runs: runs/train, or runs/evolve with --evolve", "Run")
    name: str = option("exp", "name of the run's folder", "Run")
    exist_ok: bool = option(False, _EXIST_OK, "Run")
    nosave: bool = option(False, "write last.pt only when the run ends or is stopped", "Run")
    save_period: int = option(-1, "also keep the weights of every Nth epoch", "Run")
    noval: bool = option(False, "validate after the last epoch only", "Run")
    val_period: int = option(1, "validate every Nth epoch, and the last", "Run", low=1)
    metric_cap: int = option(100, _METRIC_CAP, "Run", fixed=True, low=1, high=30000)
    noplots: bool = option(False, "draw no pictures", "Run")

    def __post_init__(self) -> None:
        if self.batch_size == 0:
            raise InputError("--batch-size cannot be 0", "Give a positive number, or -1 to fit memory.")
        if self.rect and self.image_weights:
            raise InputError(
                "--rect fixes which images share a batch, so --image-weights cannot draw them", "Drop one of the two."
            )
        if self.image_weights and self.noval:
            raise InputError(
                "--image-weights needs each class's AP, which --noval withholds", "Use --val-period instead of --noval."
            )
        if self.check and (self.evolve or self.resume):
            raise InputError(
                "--check stops before training, so it cannot go with --evolve or --resume", "Run it alone first."
            )
        if self.evolve and (self.sync_bn or self.save_period > 0):
            raise InputError(
                "a trial of --evolve has one rank and keeps no checkpoints, so --sync-bn and --save-period cannot act",
                "Drop them.",
            )

    @property
    def varying_shapes(self) -> bool:
        """Whether the images of training batches differ in size."""
        return self.rect or self.multi_scale

    @property
    def runs_folder(self) -> str:
        return self.project or ("runs/evolve" if self.evolve else "runs/train")

    @property
    def folder(self) -> Path:
        return Path(self.runs_folder, self.name).expanduser()


@dataclass(frozen=True)
class ModelOptions:
    """What every command that runs a trained model takes."""

    RETIRED: ClassVar[dict[str, str]] = {
        "--save-hybrid": "It mixed labels into predictions and so inflated mAP. Use --save-txt.",
        "--dnn": "ONNX files run through onnxruntime: drop the flag.",
        "--update": "best.pt holds no optimizer and is ready to deploy: drop the flag.",
        "--visualize": "To see feature maps, put forward hooks on models.load(weights).network.",
    }

    weights: str = option(
        "", "our .pt, a YOLOv5 or Ultralytics .pt, or Darknet .weights; val and detect run .onnx too", "Model"
    )
    cfg: str = option("", "the cfg of Darknet weights; by default the one beside them", "Model")
    imgsz: tuple[int, ...] = option(
        (), "long side, or height and width; by default the size the model was trained at", "Model", **_IMAGE_SIZE
    )
    device: str = option("", "cpu, mps or a GPU's number; by default the best one", "Model")
    half: bool = option(False, "compute in fp16", "Model")

    def __post_init__(self) -> None:
        if not self.weights:
            raise InputError("no --weights given", "Name a model, such as runs/train/exp/weights/best.pt.")
        if len(self.imgsz) > 2:
            raise InputError(f"--imgsz has {len(self.imgsz)} numbers", "Give one, or height and width.")


@dataclass(frozen=True)
class PredictOptions(ModelOptions):
    """What val.py and detect.py share."""

    augment: bool = option(False, "also predict at two smaller scales, one of them flipped", "Prediction")
    save_txt: bool = option(False, "write each image's boxes as a YOLO label file", "Output")
    save_conf: bool = option(False, "add the confidence to the rows of --save-txt", "Output")
    name: str = option("exp", "name of the output folder", "Output")
    exist_ok: bool = option(False, _EXIST_OK, "Output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_conf and not self.save_txt:
            raise InputError("--save-conf adds a column to the files of --save-txt", "Add --save-txt.")


@dataclass(frozen=True)
class ValOptions(PredictOptions):
    """Measure a detector's COCO mAP on a dataset."""

    data: str = option("", "a dataset yaml, .data file or folder; by default the one the model was trained on", "Data")
    task: Literal["val", "test", "train", "speed"] = option(
        "val", "the split to measure; speed times val at the thresholds of detect.py", "Data"
    )
    batch_size: int = option(32, "images a batch; it does not change the result", "Data", aliases=("batch",), low=1)
    workers: int | None = option(None, _WORKERS, "Data", low=0, high=256)
    single_cls: bool = option(False, "treat all classes as one", "Data")
    skip_bad: bool = option(False, _SKIP_BAD, "Data")
    trust_index: bool = option(False, _TRUST_INDEX, "Data")
    conf_thres: float | None = option(
        None, "lowest confidence kept: 0.001, or 0.25 with --task speed", "Prediction", aliases=("conf",), **_SHARE
    )
    iou_thres: float | None = option(
        None,
        "IoU above which NMS drops a box: 0.6, or 0.45 with --task speed",
        "Prediction",
        aliases=("iou",),
        **_SHARE,
    )
    max_det: int | None = option(
        None, "most detections an image: 300, or --metric-cap if that is more", "Prediction", low=1, high=30000
    )
    metric_cap: int = option(100, _METRIC_CAP, "Prediction", low=1, high=30000)
    verbose: bool = option(False, "list every class, even if there are more than 50", "Output")
    save_json: bool = option(False, "write the detections in COCO's result format", "Output")
    project: str = option("runs/val", "folder of the output folders", "Output")


@dataclass(frozen=True)
class DetectOptions(PredictOptions):
    """Find objects in images, videos and streams."""

    source: str = option("", "an image, video, folder, glob, list file, webcam number or stream address", "Source")
    vid_stride: int = option(1, "use every Nth frame of a video", "Source", low=1)
    data: str = option("", "a dataset or .names file whose class names replace the model's", "Source")
    conf_thres: float = option(0.25, "lowest confidence kept", "Prediction", aliases=("conf",), **_SHARE)
    iou_thres: float = option(0.45, "IoU above which NMS drops a box", "Prediction", aliases=("iou",), **_SHARE)
    max_det: int = option(1000, "most detections an image", "Prediction", low=1, high=30000)
    classes: tuple[str, ...] = option((), "keep only these classes, by number or name", "Prediction")
    agnostic_nms: bool = option(False, "let boxes of different classes suppress each other", "Prediction")
    view_img: bool = option(False, "show the results in a window; q stops", "Output")
    save_format: Literal[0, 1] = option(0, "rows of --save-txt hold centre and size (0) or corners (1)", "Output")
    save_csv: bool = option(False, "write all detections to predictions.csv", "Output")
    save_crop: bool = option(False, "write each detection as an image under crops/", "Output")
    nosave: bool = option(False, "write no drawn images or videos", "Output")
    line_thickness: int | None = option(
        None, "width of drawn lines in pixels; by default it follows the image size", "Output", low=1, high=100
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


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    """Write a detector as ONNX, and check the file against the model."""

    include: tuple[Literal["onnx"], ...] = option(
        ("onnx",), "the format; other runtimes, such as TensorRT, start from ONNX", "Export"
    )
    batch_size: int = option(1, "images a batch", "Export", aliases=("batch",), low=1)
    dynamic: bool = option(False, "let batch, height and width vary", "Export")
    opset: int = option(17, "ONNX operator set", "Export", low=12, high=20)
    layout: Literal["yolov5", "yolov8"] | None = option(
        None, "layout of the output; by default that of the head's family", "Export"
    )
