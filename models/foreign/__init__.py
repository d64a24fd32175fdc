"""One reader for each of other programs' model formats. Nothing in a file is ever executed."""

from . import darknet, onnx_file, peer_checkpoint, peer_yaml

__all__ = ["darknet", "onnx_file", "peer_checkpoint", "peer_yaml"]
