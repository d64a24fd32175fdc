"""What export.py replaces, and which ONNX files open."""

import shutil
from pathlib import Path

import onnx
import pytest
from layouts import put

from boxwright import export, models
from boxwright.utils.errors import InputError


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    weights = shutil.copy(trained / "weights" / "best.pt", tmp_path_factory.mktemp("export"))
    return export.run(weights=weights, batch=2)


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def with_only(path, keys):
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {key: metadata(path)[key] for key in keys})
    return graph.SerializeToString()


def test_the_metadata_has_what_ultralytics_wants(exported):
    assert metadata(exported).items() >= {"task": "detect", "batch": "2", "format": "1"}.items()


def test_a_file_of_the_first_release_opens_and_is_replaced(exported, trained):
    shutil.copytree(trained, "run")
    path = put("run/weights/best.onnx", with_only(exported, ["format", "names", "stride", "layout", "imgsz", "data"]))
    assert models.load(path).names == ("circle", "square", "triangle")
    assert metadata(export.run(weights="run/weights/best.pt"))["batch"] == "1"


def test_somebody_elses_file_is_kept_and_named_for_what_it_is(exported):
    shutil.copy(exported.with_suffix(".pt"), "best.pt")
    contents = {
        with_only(exported, ["names", "stride", "task", "batch", "imgsz"]): "without the metadata",
        b"<html></html>": "it is a web page",
        Path("best.pt").read_bytes(): "it is a PyTorch file",
        exported.read_bytes()[:999]: "not a whole ONNX file",
    }
    for content, words in contents.items():
        path = put("best.onnx", content)
        with pytest.raises(InputError, match="did not make it"):
            export.run(weights="best.pt")
        assert path.read_bytes() == content
        with pytest.raises(InputError, match=words):
            models.load(path)
