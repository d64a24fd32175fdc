"""From the options that were given to those of a run: defaults < --options < flags, or a saved run's."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from boxwright.utils.data.dataset import Dataset
from boxwright.utils.data.sources.demo import EPOCHS, IMAGE_SIZE
from boxwright.utils.data.sources.spec import DEMO, find_dataset
from boxwright.utils.data.split import Split
from boxwright.utils.errors import InputError, blame
from boxwright.utils.options.fields import describe, flag, parse
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.run.hyps import load_hyp
from boxwright.utils.system import console, files, text
from boxwright.utils.system.dist import World
from boxwright.utils.training import checkpoint
from boxwright.utils.training.progress import Best, Progress
from boxwright.utils.training.recipe import Recipe

OPTIONS_FORMAT = 1
DEFAULT_IMAGE_SIZE, DEFAULT_EPOCHS = 640, 100
OF_ONE_LAUNCH = ("resume", "exist_ok", "time", "options", "check")
_PATHS = ("data", "weights", "cfg", "search_space")
_HYP_KEYS = ("hyp", "set", "optimizer", "label_smoothing")
_NEW_RUN = "To train on from these weights in a new run, give its weights/last.pt as --weights."


def given_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The options that the user chose, by flags or in the file of --options."""
    given = parse(TrainOptions, flags)
    if not given.get("options"):
        return given
    path = Path(given["options"]).expanduser()
    content = text.read_yaml(path)
    with blame(path):
        files.check_format(content.pop("format", OPTIONS_FORMAT), OPTIONS_FORMAT)
    given = {
        key: value for key, value in parse(TrainOptions, content, path).items() if key not in ("resume", "exist_ok")
    } | given
    config = TrainOptions(**given)
    if (
        path.name == "opt.yaml"
        and (config.exist_ok or config.resume)
        and path.resolve().parent == config.folder.resolve()
    ):
        raise InputError(
            "--options repeats a run, and must not write into it",
            "Give another --name, or drop --exist-ok and --resume.",
            path,
        )
    return given


def with_defaults(config: TrainOptions) -> TrainOptions:
    """Fill in what depends on the dataset only, and make paths hold from any folder."""
    demo = find_dataset(config.data) == DEMO
    image_size, epochs = (IMAGE_SIZE, EPOCHS) if demo else (DEFAULT_IMAGE_SIZE, DEFAULT_EPOCHS)
    paths: dict[str, Any] = {key: _absolute(getattr(config, key)) for key in _PATHS}
    return dataclasses.replace(config, imgsz=config.imgsz or image_size, epochs=config.epochs or epochs, **paths)


def stored(config: TrainOptions) -> dict[str, Any]:
    """The options that belong to a run rather than to one launch of it."""
    return {key: value for key, value in dataclasses.asdict(config).items() if key not in OF_ONE_LAUNCH}


def find_run(given: dict[str, Any], marker: str) -> Path | None:
    """The folder that --resume means, which holds the file `marker`. With `auto` there may be none yet."""
    config = TrainOptions(**given)
    if config.resume == "auto":
        return config.folder if (config.folder / marker).exists() else None
    if config.resume.lower() in ("latest", "true"):
        project = Path(config.runs_folder).expanduser()
        found = [
            file
            for file in ([config.folder / marker] if "name" in given else project.glob(f"**/{marker}"))
            if file.exists()
        ]
        if not found:
            raise InputError(
                f"there is no run to resume in {config.folder if 'name' in given else project}",
                "Name its folder: --resume PATH.",
            )
        return max(found, key=os.path.getmtime).parents[marker.count("/")]
    path = Path(config.resume).expanduser()
    is_marker = path.is_file() and path.absolute().match(marker)
    folder = path.absolute().parents[marker.count("/")] if is_marker else path
    if not (folder / marker).is_file():
        raise InputError(
            f"this is neither a run's {marker} nor a folder that has one",
            "To start from other weights, give them as --weights.",
            path,
        )
    places = {
        "name": folder.resolve().name == given.get("name"),
        "project": folder.resolve().parent == Path(config.runs_folder).resolve(),
    }
    if moved := [key for key, same in places.items() if key in given and not same]:
        raise InputError(
            f"--{moved[0]} differs from the place of {folder}",
            "A run goes on where it is: move or copy its folder first.",
        )
    return folder


def resolve(given: dict[str, Any]) -> TrainOptions:
    """The options of the run. Where it is resumed, `resume` is its folder."""
    if given.get("search_space"):
        raise InputError("--search-space belongs to --evolve", "Add --evolve, or drop it.")
    if not given.get("resume") or given["resume"].lower() == "false":
        return with_defaults(dataclasses.replace(TrainOptions(**given), resume=""))
    folder = find_run(given, "weights/last.pt")
    if folder is None:
        return with_defaults(dataclasses.replace(TrainOptions(**given), resume="", exist_ok=True))
    saved = checkpoint.load(folder / "weights" / "last.pt")
    if "training" not in saved:
        raise InputError("it holds weights only", _NEW_RUN, folder / "weights" / "last.pt")
    before = TrainOptions(**saved["training"]["options"])
    if 0 <= saved["image_size"] - (given.get("imgsz") or 0) < saved["stride"]:
        given = given | {"imgsz": before.imgsz}  # it was rounded up then, too
    if given.get("batch_size") == -1:
        given = given | {"batch_size": before.batch_size}
    return changed(before, Hyp(**saved["training"]["hyp"]), given | {"resume": str(folder)}, folder)


def changed(
    before: TrainOptions, hyp: Hyp, given: dict[str, Any], folder: Path, also_fixed: tuple[str, ...] = ()
) -> TrainOptions:
    """A saved run's options with the given ones applied. Those that would make it another run are refused."""
    given = {key: _absolute(value) if key in _PATHS else value for key, value in given.items() if value is not None}
    if choices := {key: given.pop(key) for key in _HYP_KEYS if key in given}:
        base = before
        if not choices.get("hyp"):  # the other choices then act on the saved recipe
            base, choices["hyp"] = dataclasses.replace(before, set=()), dataclasses.asdict(hyp)
        with console.muted():
            wanted = dataclasses.asdict(load_hyp(dataclasses.replace(base, **choices))[0])
        if differing := [key for key, value in dataclasses.asdict(hyp).items() if wanted[key] != value]:
            raise InputError(f"a resume cannot change {console.listing(differing)}", _NEW_RUN, folder)
    for name, (_, _, about) in describe(TrainOptions).items():
        old = getattr(before, name)
        new = given.get(name, old)
        same = new == old or (name in _PATHS and os.path.abspath(new) == old)  # the file may be gone by now
        if (about.fixed or name in also_fixed) and not same:
            raise InputError(
                f"a resume cannot change {flag(name)}, which was {old!r}", f"Drop the flag. {_NEW_RUN}", folder
            )
    given.update(project=str(folder.parent), name=folder.name)
    return dataclasses.replace(before, **given)


def check_classes(saved: dict[str, Any], dataset: Dataset) -> None:
    if tuple(saved["names"]) != dataset.names:
        cause = (
            f"the classes were {console.listing(saved['names'])}, and are now {console.listing(dataset.names)}, "
            "so the run cannot be resumed"
        )
        raise InputError(cause, _NEW_RUN, dataset.spec.file)


def circumstances(train: Split, val: Split, world: World, threads: int) -> dict[str, Any]:
    """What a resume compares, to say whether it is exact."""
    return {"train": train.fingerprint, "val": val.fingerprint, "world size": world.size, "thread count": threads}


def adapt(
    training: dict[str, Any], now: dict[str, Any], recipe: Recipe, config: TrainOptions, progress: Progress, best: Best
) -> None:
    """Fit a restored state to what has changed since, and say how the rest of the run will differ."""
    before, then = TrainOptions(**training["options"]), training["circumstances"]
    epoch = progress.epoch
    if then["train"] != now["train"]:
        console.warn(
            "the training images or labels have changed. This epoch starts again, and the resume is no longer exact."
        )
        progress.start_epoch(epoch)
    if then["val"] != now["val"]:
        console.warn(
            "the validation images or labels have changed, so earlier mAP is not comparable, "
            "and best.pt is chosen anew."
        )
        best.fitness = None
    differing = [key for key in ("world size", "thread count") if then[key] != now[key]]
    differing += [
        flag(key)
        for key in ("batch_size", "amp", "sync_bn", "device", "compile", "graphs")
        if getattr(before, key) != getattr(config, key)
    ]
    if differing:
        console.notice(f"changed: {', '.join(differing)}. The run goes on, but not bit for bit as it would have.")
    if recipe.epochs < (begun := epoch + (progress.position > 0)):
        raise InputError(f"--epochs {recipe.epochs} is less than the {begun} that were begun", f"Give {begun} or more.")
    if before.epochs and before.epochs != recipe.epochs:
        old, new = (
            plan.rates(epoch, 0).weights for plan in (dataclasses.replace(recipe, epochs=before.epochs), recipe)
        )
        mosaic = (
            f"runs until epoch {recipe.mosaic_epochs}"
            if recipe.hyp.mosaic and epoch < recipe.mosaic_epochs
            else "stays off"
        )
        console.notice(
            f"the schedule now spans {recipe.epochs} epochs: the learning rate goes from {old:.3g} to {new:.3g}, "
            f"and mosaic {mosaic}. best.pt is kept until it is beaten."
        )


def _absolute(name: str) -> str:
    """A file's full path. A packaged name stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name
