"""Starting, resuming or joining a search."""

import dataclasses
import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from boxwright.utils.data.dataset import Dataset
from boxwright.utils.errors import InputError
from boxwright.utils.evolution.history import FILE, FORMAT, History
from boxwright.utils.evolution.space import load_space
from boxwright.utils.evolution.trial import Train
from boxwright.utils.evolution.work import Search
from boxwright.utils.options.fields import describe, flag, parse
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.run import resume
from boxwright.utils.run.batch_size import usual_batch_size
from boxwright.utils.run.feed import cache_images, open_dataset
from boxwright.utils.run.hyps import load_hyp
from boxwright.utils.system import console, files, processes
from boxwright.utils.system.dist import World
from boxwright.utils.training.network import Execution
from boxwright.utils.training.recipe import Recipe

# Options that a run may change on a resume, and a search may not: its trials would no longer compare.
_ALSO_FIXED = ("epochs", "batch_size", "noval", "val_period", "patience", "nan_to_zero")


class ModelFacts(NamedTuple):
    head: str
    image_size: int
    fingerprint: str  # of the architecture and the starting weights


Summarise = Callable[[TrainOptions, Hyp, Dataset], ModelFacts]


def is_search(given: dict[str, Any]) -> bool:
    target = Path(given.get("resume") or "").expanduser()
    return bool(given.get("evolve")) or (
        bool(given.get("resume")) and (target.name == FILE or (target / FILE).exists())
    )


def search(given: dict[str, Any], world: World, stop: processes.Stop, train: Train, summarise: Summarise) -> Path:
    """Start, resume or join a search, and work on it until it is done. Returns its folder."""
    config, saved_hyp = world.decide(lambda: _resolve(given))
    devices = world.devices(config.device)
    # A trial has one device. What it would refuse is refused now, before any has started.
    Execution(devices[:1], World(), varying_shapes=config.varying_shapes).choose_graphs(config.graphs)
    dataset = open_dataset(config, world)
    if not dataset.splits["val"].sample_boxes(1)[0].size:
        raise InputError(
            "val has no labels, so no trial can be told from another",
            "Label it, or raise --fraction.",
            dataset.spec.file,
        )
    count = len(dataset.splits["train"])
    hyp = saved_hyp or world.decide(lambda: load_hyp(config, count)[0])
    model = summarise(config, hyp, dataset)
    # Trials open the index and the image cache that are built here.
    trial_config = dataclasses.replace(config, imgsz=model.image_size, trust_index=True)
    trial_config = dataclasses.replace(trial_config, cache=cache_images(dataset, trial_config, world)[2])  # type: ignore[arg-type]
    identity = {
        "dataset": [list(dataset.names), *(dataset.splits[name].fingerprint for name in ("train", "val"))],
        "model": model.fingerprint,
    }

    folder = world.decide(
        lambda: (
            Path(config.resume)
            if config.resume
            else files.output_folder(config.runs_folder, config.name, config.exist_ok)
        )
    )
    _require_shared_locks(folder, world)
    history = History(folder)
    with history.locked():
        if not history.header:
            assert config.epochs is not None
            recipe = Recipe(hyp, config.epochs, max(config.batch_size or 0, 0) or usual_batch_size(hyp, count), count)
            space = load_space(config, recipe, model.head, len(dataset.names))
            history.append("search", format=FORMAT, options=resume.stored(config), hyp=hyp, space=space, **identity)
        _check_same(history, config, hyp, identity)
        if config.evolve and config.evolve > history.target:
            history.append("target", trials=config.evolve)
    Search(folder, history, trial_config, hyp, train, world, stop).work([str(device) for device in devices])
    return folder


def _resolve(given: dict[str, Any]) -> tuple[TrainOptions, Hyp | None]:
    """The options that were given for a new search, or else the options and the recipe of the one that is there."""
    given = {"evolve": None} | given
    lookup = given | {"evolve": 1, "resume": given.get("resume") or "auto"}
    folder = resume.find_run(lookup, FILE) if given.get("resume") or given.get("exist_ok") else None
    history = History(folder or Path())
    if folder:
        history.read()
    if not folder or not history.header:
        joins = bool(given.get("resume") or given.get("exist_ok"))
        return resume.with_defaults(dataclasses.replace(TrainOptions(**given), resume="", exist_ok=joins)), None
    before, hyp = TrainOptions(**parse(TrainOptions, history.header["options"])), Hyp(**history.header["hyp"])
    if given["evolve"] and given["evolve"] < history.target:
        raise InputError(
            f"the search is set to {history.target} trials, more than --evolve {given['evolve']}",
            "Give that number or a larger one.",
            folder,
        )
    return resume.changed(before, hyp, given | {"resume": str(folder)}, folder, _ALSO_FIXED), hyp


def _check_same(history: History, config: TrainOptions, hyp: Hyp, identity: dict[str, Any]) -> None:
    """Trials compare only within one dataset, model and length. Two commands may have started at the same moment."""
    fixed = [name for name, (*_, about) in describe(TrainOptions).items() if about.fixed or name in _ALSO_FIXED]
    header = history.header

    def facts(hyp: Hyp, identity: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        flags = {flag(name): chosen[name] for name in fixed if name in chosen}
        return {"recipe": hyp, "dataset": identity["dataset"], "model": identity["model"], **flags}

    ours = facts(hyp, identity, json.loads(json.dumps(resume.stored(config))))
    theirs = facts(Hyp(**header["hyp"]), header, header["options"])
    if differing := [key for key, value in theirs.items() if ours[key] != value]:
        raise InputError(
            f"this search has another {console.listing(differing)}, so its trials would not compare",
            "Start a new one under another --name.",
            history.path.parent,
        )


def _require_shared_locks(folder: Path, world: World) -> None:
    """Every other rank must find that a lock which rank 0 holds is taken."""
    if world.size == 1:
        return
    path = world.decide(lambda: folder / f".probe-{uuid.uuid4().hex}.lock")
    lock = files.lock(path)
    world.decide(lambda: files.try_lock(lock))
    unshared = world.any(not world.is_main and (not path.exists() or files.try_lock(lock)))
    lock.release()
    with suppress(OSError):
        path.unlink()
    if unshared:
        raise InputError(
            "not every rank sees this folder with working locks, which a search needs",
            "Put --project on a shared filesystem that has flock, or use one node.",
            folder,
        )
