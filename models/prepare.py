"""The model that a run starts with, from --cfg, --weights and the dataset."""

from dataclasses import dataclass

import torch

from boxwright.models import weights
from boxwright.models.detector import Detector
from boxwright.models.foreign import darknet
from boxwright.models.heads.anchor_fit import GOOD_RECALL, TRAINED_RECALL, fit_anchors
from boxwright.models.heads.anchor_free import AnchorFreeHead
from boxwright.utils import images
from boxwright.utils.data.dataset import Dataset
from boxwright.utils.options.hyp import Hyp, notice_unused
from boxwright.utils.plugin import Plugin

DEFAULT_CFG = "yolov8n.yaml"


@dataclass(frozen=True)
class Start:
    """What a new run's model is made from."""

    cfg: str
    weights: str
    image_size: int | None
    seed: int
    fits_anchors: bool
    plugin: Plugin


def prepare(start: Start, hyp: Hyp, dataset: Dataset) -> Detector:
    """Build the model for this dataset's classes, fit its anchors and transfer weights into it."""
    source, state = weights.read_for_transfer(start.weights, start.cfg) if start.weights else (None, {})
    if source and (not start.cfg or weights.is_darknet(start.weights)):
        spec = source.spec
    else:
        spec = weights.read_spec(start.cfg or DEFAULT_CFG)
        if source and isinstance(source.head, AnchorFreeHead) and spec.layers == source.spec.layers:
            # Its usual width follows the class count, and another width would lose the whole class branch.
            spec = spec.with_head(class_width=source.head.class_width)
    if spec.name.endswith(".cfg") and (start.cfg or weights.is_darknet(start.weights)):
        darknet.tell_unused(spec.name, len(dataset.names))
    if spec.head.kind == "anchor" and round(hyp.anchors):
        spec = spec.with_head(anchors=(), anchor_count=round(hyp.anchors))

    # Every rank starts from the same weights, whatever its own generators are seeded with.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(start.seed)
        model = Detector(spec, dataset.names)
        model.image_size = images.fit_to_stride(start.image_size or model.image_size, model.stride)
        if start.fits_anchors:
            is_trained = hyp.fit_to_run and source is not None and source.spec.head.anchors == spec.head.anchors
            enough = TRAINED_RECALL if is_trained else GOOD_RECALL
            if (fitted := fit_anchors(model, dataset.splits["train"], hyp.anchor_t, enough)) != model.spec:
                model = Detector(fitted, dataset.names, model.image_size)
    notice_unused(hyp, model.head.hyp_group)
    if source:
        weights.transfer(source, state, model)
    return model
