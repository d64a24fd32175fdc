"""The model that a run starts with, from --cfg, --weights and the dataset."""

import hashlib
from pathlib import Path

import torch

from boxwright import utils

from . import weights
from .anchors import GOOD_RECALL, TRAINED_RECALL, fit_anchors
from .detector import Detector
from .foreign import darknet
from .heads import AnchorFreeHead

DEFAULT_CFG = "yolov8n.yaml"


def prepare(config: utils.TrainOptions, hyp: utils.Hyp, dataset: utils.data.Dataset) -> Detector:
    """Build the model for this dataset's classes, fit its anchors and transfer weights into it."""
    source, state = weights.read_for_transfer(config.weights, config.cfg) if config.weights else (None, {})
    if source and (not config.cfg or weights.is_darknet(config.weights)):
        spec = source.spec
    else:
        spec = weights.read_spec(config.cfg or DEFAULT_CFG)
        if source and isinstance(source.head, AnchorFreeHead) and spec.layers == source.spec.layers:
            # Its usual width follows the class count, and another width would lose the whole class branch.
            spec = spec.with_head(class_width=source.head.class_width)
    if spec.name.endswith(".cfg") and (config.cfg or weights.is_darknet(config.weights)):
        darknet.tell_unused(spec.name, len(dataset.names))
    if spec.head.kind == "anchor" and round(hyp.anchors):
        spec = spec.with_head(anchors=(), anchor_count=round(hyp.anchors))
    utils.hyp.notice_unused(hyp, spec.head.kind)

    # Every rank starts from the same weights, whatever its own generators are seeded with.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = Detector(spec, dataset.names)
        model.image_size = utils.images.fit_to_stride(config.imgsz or model.image_size, model.stride)
        if not config.noautoanchor:
            is_trained = hyp.fit_to_run and source is not None and source.spec.head.anchors == spec.head.anchors
            enough = TRAINED_RECALL if is_trained else GOOD_RECALL
            if (fitted := fit_anchors(model, dataset.splits["train"], hyp.anchor_t, enough)) != model.spec:
                model = Detector(fitted, dataset.names, model.image_size)
    if source:
        weights.transfer(source, state, model)
    return model


def summarise(config: utils.TrainOptions, hyp: utils.Hyp, dataset: utils.data.Dataset) -> utils.evolution.ModelFacts:
    """What a search needs to know of the model that its trials will build."""
    model = prepare(config, hyp, dataset)
    digest = hashlib.sha256(repr((model.spec.layers, model.spec.head.kind, model.spec.head.sources)).encode())
    digest.update(utils.files.sha256(Path(config.weights).expanduser()).encode() if config.weights else b"")
    return utils.evolution.ModelFacts(model.spec.head.kind, model.image_size, digest.hexdigest())
