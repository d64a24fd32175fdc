"""Opening a `.pt` file without running anything in it.

YOLOv5's and Ultralytics' files are pickles of their model objects. They are read through torch's `weights_only`
unpickler, with an inert stand-in for each of their classes.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from boxwright.models.foreign import peer_yaml
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

_HARMLESS = re.compile(
    r"(models|utils|ultralytics|yolov5|torch\.nn\.modules)(\.[a-z_0-9]+)*\.([A-Z]\w*|v\d+\w+Loss)"
    r"|numpy(\._?core\.multiarray)?\.(scalar|_reconstruct|ndarray|dtype)|numpy\.dtypes\.\w+"
    r"|pathlib(\._local)?\.\w*Path|argparse\.Namespace|types\.SimpleNamespace|builtins\.range|torch\.torch_version\.TorchVersion"
    r"|dill\._dill\._load_type"
)


class StandIn:
    """Takes whatever a pickle would construct or call it with, keeps the attributes, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _stand_ins(names: list[str]) -> list[Any]:
    """Something inert for each name that a pickle calls, if all of them are known."""
    classes = [name.rpartition(".")[2] for name in names]
    for name in classes:
        peer_yaml.refuse_other_task(name)
    unknown = [name for name in names if not _HARMLESS.fullmatch(name)]
    if unknown:
        cause = f"opening it would call {console.listing(unknown)}, which is never done"
        raise InputError(cause, "Use a checkpoint of an unmodified YOLOv5 or Ultralytics.")
    # Where dill was installed, it pickled types such as set as a call that looks them up.
    return [(lambda _: StandIn) if name == "_load_type" else type(name, (StandIn,), {}) for name in classes]


def unpickle(path: Path) -> dict[str, Any]:
    """The dictionary in a `.pt` file, ours or theirs."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            with torch.serialization.safe_globals([StandIn, *zip(_stand_ins(names), names, strict=True)]):
                content = torch.load(path, "cpu", weights_only=True)
    except (InputError, MemoryError):
        raise
    except Exception:  # a damaged pickle or zip raises nearly anything
        raise InputError("not a PyTorch checkpoint that is whole and safe to open", "Fetch or copy it again.") from None
    return content if isinstance(content, dict) else {"model": content}
