"""Running a search. Every rank, device and command takes its next job from the shared history, and waits for none."""

import dataclasses
import json
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from .. import console, data, files, options, processes, training
from ..config import TrainOptions
from ..dist import World
from ..errors import Failure, InputError
from ..hyp import Hyp, load_hyp
from ..training import resume
from . import planning, results
from .history import FILE, FORMAT, History, Job, Result
from .space import Space, load_space
from .trial import Train, Trial

# Options that a run may change on a resume, and a search may not: its trials would no longer compare.
_ALSO_FIXED = ("epochs", "batch_size", "noval", "val_period", "patience", "nan_to_zero")


class ModelFacts(NamedTuple):
    head: str
    image_size: int
    fingerprint: str  # of the architecture and the starting weights


Summarise = Callable[[TrainOptions, Hyp, data.Dataset], ModelFacts]


def is_search(given: dict[str, Any]) -> bool:
    target = Path(given.get("resume") or "").expanduser()
    return bool(given.get("evolve")) or (
        bool(given.get("resume")) and (target.name == FILE or (target / FILE).exists())
    )


def search(given: dict[str, Any], world: World, stop: processes.Stop, train: Train, summarise: Summarise) -> Path:
    """Start, resume or join a search, and work on it until it is done. Returns its folder."""
    config, hyp = world.decide(lambda: _resolve(given))
    devices = [str(device) for device in world.devices(config.device)]
    dataset = training.open_dataset(config, world)
    if not dataset.splits["val"].sample_boxes(1)[0].size:
        raise InputError(
            "val has no labels, so no trial can be told from another",
            "Label it, or raise --fraction.",
            dataset.spec.file,
        )
    model = summarise(config, hyp, dataset)
    # Trials open the index and the image cache that are built here.
    trial_config = dataclasses.replace(config, imgsz=model.image_size, trust_index=True)
    trial_config = dataclasses.replace(trial_config, cache=training.cache_images(dataset, trial_config, world)[2])  # type: ignore[arg-type]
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
            count = len(dataset.splits["train"])
            recipe = training.Recipe(
                hyp, config.epochs, max(config.batch_size or 0, 0) or training.usual_batch_size(hyp, count), count
            )
            space = load_space(config, recipe, model.head, len(dataset.names))
            history.append("search", format=FORMAT, options=resume.stored(config), hyp=hyp, space=space, **identity)
        _check_same(history, config, hyp, identity)
        if config.evolve and config.evolve > history.target:
            history.append("target", trials=config.evolve)
    Search(folder, history, trial_config, hyp, train, world, stop).work(devices)
    return folder


class Search:
    """One command's share of the work."""

    def __init__(
        self,
        folder: Path,
        history: History,
        config: TrainOptions,
        hyp: Hyp,
        train: Train,
        world: World,
        stop: processes.Stop,
    ) -> None:
        self.folder, self.history, self.config, self.hyp, self.train, self.world, self.stop = (
            folder,
            history,
            config,
            hyp,
            train,
            world,
            stop,
        )
        self.space = Space.from_dict(history.header["space"])
        self.own_genes = {name: getattr(hyp, name) for name in self.space.ranges}
        self.scratch = folder / ".trials"
        self.running: dict[str, tuple[Trial, filelock.BaseFileLock]] = {}  # by device
        self.told = set(history.results)

    def work(self, devices: list[str]) -> None:
        console.say(
            f"Searching in {self.folder}: {len(self.history.trials)} of "
            f"{console.count(self.history.target, 'trial')} are done, "
            f"each of {console.count(self.config.epochs or 0, 'epoch')}."
        )
        console.say(f"Genes: {', '.join(self.space.ranges)}")
        self._set_status("running")
        self.world.on_failure.append(lambda failure: self._set_status(failure.state, str(failure)))
        with self.stop.listening():
            try:
                while not (reason := self.stop.reason()) and self._advance(devices):
                    wait([trial.connection for trial, _ in self.running.values()], timeout=0.25)
            finally:
                # The history still has them as started, so they are run again.
                for device in list(self.running):
                    self.running[device][0].close()
                    self._release(device)
            (reason,) = self.world.max(reason)
        self._conclude(reason)

    def _advance(self, devices: list[str]) -> bool:
        """Record what has ended, and start what can be. Returns whether the search has anything left to do."""
        ended = {device: result for device, (trial, _) in self.running.items() if (result := trial.poll())}
        with self.history.locked():
            for device, result in ended.items():
                self._record(self.running[device][0], result)
                self._release(device)
            for device in (device for device in devices if device not in self.running):
                self._start_next(device, neighbours=len(devices) * self.world.local_size)
            if ended:
                self._write_outputs()
        for key in [key for key in self.history.results if key not in self.told]:
            self.told.add(key)
            console.say(results.line(self.history.jobs[key], self.history.results[key], self.history))
        return (
            any(planning.open_jobs(self.history, self.space, self.own_genes, self.config.seed))
            if not self.running
            else True
        )

    def _start_next(self, device: str, neighbours: int) -> None:
        """A job belongs to whoever holds its lock. One that was started, and that nobody holds, was cut off."""
        mine = [trial.job for trial, _ in self.running.values()]
        for job in planning.open_jobs(self.history, self.space, self.own_genes, self.config.seed):
            place = self.scratch / f"{job.trial}-{job.repeat}"
            lock = files.lock(place.with_suffix(".lock"))
            if job in mine or not _acquire(lock):
                continue
            if job.key not in self.history.jobs:
                self.history.append("start", job=job)
            shutil.rmtree(place, ignore_errors=True)
            config = self._config_for(job, device, place)
            self.running[device] = (
                Trial(
                    job,
                    self.train,
                    config,
                    planning.bars(self.history, job, self.space, config.epochs or 0),
                    neighbours,
                ),
                lock,
            )
            return

    def _config_for(self, job: Job, device: str, place: Path) -> TrainOptions:
        recipe: dict[str, Any] = {
            "hyp": dataclasses.asdict(self.hyp) | job.genes,
            "set": (),
            "optimizer": None,
            "label_smoothing": None,
        }
        return dataclasses.replace(
            self.config,
            **recipe,
            seed=job.seed,
            device=device,
            project=str(place.parent),
            name=place.name,
            exist_ok=True,
            resume="",
            noplots=True,
        )

    def _record(self, trial: Trial, result: Result) -> None:
        job, history = trial.job, self.history
        is_best = (
            not job.repeat
            and result.status == "finished"
            and all(planning.rank_key(result) > planning.rank_key(other) for _, other in history.trials)
        )
        if is_best and not self.config.nosave:
            (self.folder / "weights").mkdir(exist_ok=True)
            (trial.folder / "weights" / "best.pt").replace(self.folder / "weights" / "best.pt")
        history.append("end", key=job.key, result=result)
        if failed := planning.hopeless(history):
            for other, _ in failed:
                history.append("again", key=other.key)
            raise Failure(
                f"the first {console.count(len(failed), 'trial')} all ended as '{result.status}', "
                f"so the search stops. They are run again on --resume.\n{result.error}"
            )

    def _release(self, device: str) -> None:
        trial, lock = self.running.pop(device)
        shutil.rmtree(trial.folder, ignore_errors=True)
        lock.release()

    def _write_outputs(self) -> None:
        files.sweep(self.folder, "*evolve*")
        results.write_tables(self.folder, self.history, self.space, self.hyp, self.config)
        if not self.config.noplots:
            results.draw(self.folder / "evolve.png", self.history, self.space)

    def _conclude(self, reason: int) -> None:
        advice = f"Go on with: {console.command('train')} --resume {console.quote(self.folder)}"
        if reason and reason != processes.OUT_OF_TIME:
            raise processes.interrupted(reason, advice)
        with self.history.locked():
            self._write_outputs()
            if not reason:
                shutil.rmtree(self.scratch, ignore_errors=True)
        recommended = planning.recommend(self.history)
        if not recommended and not reason:
            raise Failure(f"no trial finished. {self.history.path} has each one's error.")
        self._set_status(*(("stopped", "--time has run out") if reason else ("finished",)))
        if recommended:
            console.say(
                f"{recommended.verdict}\nTrain with that recipe by adding: "
                f"--hyp {console.quote(self.folder / 'hyp_evolve.yaml')}"
            )
        if reason:
            console.say(f"--time has run out. {advice}")

    def _set_status(self, state: str, reason: str = "") -> None:
        if self.world.is_main:
            with self.history.locked():
                files.write_json(
                    self.folder / "status.json", {"state": state, "trials": len(self.history.trials), "reason": reason}
                )


def _resolve(given: dict[str, Any]) -> tuple[TrainOptions, Hyp]:
    """The options and the starting recipe: those given for a new search, and else those of the one that is there."""
    given = {"evolve": None} | given
    lookup = given | {"evolve": 1, "resume": given.get("resume") or "auto"}
    folder = resume.find_run(lookup, FILE) if given.get("resume") or given.get("exist_ok") else None
    history = History(folder or Path())
    if folder:
        history.read()
    if not folder or not history.header:
        joins = bool(given.get("resume") or given.get("exist_ok"))
        config = resume.with_defaults(dataclasses.replace(TrainOptions(**given), resume="", exist_ok=joins))
        return config, load_hyp(config)[0]
    before, hyp = TrainOptions(**options.parse(TrainOptions, history.header["options"])), Hyp(**history.header["hyp"])
    if given["evolve"] and given["evolve"] < history.target:
        raise InputError(
            f"the search is set to {history.target} trials, more than --evolve {given['evolve']}",
            "Give that number or a larger one.",
            folder,
        )
    return resume.changed(before, hyp, given | {"resume": str(folder)}, folder, _ALSO_FIXED), hyp


def _check_same(history: History, config: TrainOptions, hyp: Hyp, identity: dict[str, Any]) -> None:
    """Trials compare only within one dataset, model and length. Two commands may have started at the same moment."""
    fixed = [name for name, (*_, about) in options.describe(TrainOptions).items() if about.fixed or name in _ALSO_FIXED]
    ours = json.loads(
        json.dumps(
            {
                "recipe": dataclasses.asdict(hyp),
                **identity,
                **{options.flag(name): getattr(config, name) for name in fixed},
            }
        )
    )
    theirs = {
        "recipe": history.header["hyp"],
        **history.header,
        **{options.flag(name): value for name, value in history.header["options"].items()},
    }
    if differing := [key for key, value in ours.items() if theirs.get(key, value) != value]:
        raise InputError(
            f"this search has another {console.listing(differing)}, so its trials would not compare",
            "Start a new one under another --name.",
            history.path.parent,
        )


def _acquire(lock: filelock.BaseFileLock) -> bool:
    """Whether a lock is ours now. Where the filesystem has none, this command is the only one."""
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        return False
    except (OSError, NotImplementedError):
        pass
    return True


def _require_shared_locks(folder: Path, world: World) -> None:
    """Every other rank must find that a lock which rank 0 holds is taken."""
    if world.size == 1:
        return
    path = world.decide(lambda: folder / f".probe-{uuid.uuid4().hex}.lock")
    lock = files.lock(path)
    world.decide(lambda: _acquire(lock))
    unshared = world.any(not world.is_main and (not path.exists() or _acquire(lock)))
    lock.release()
    with suppress(OSError):
        path.unlink()
    if unshared:
        raise InputError(
            "not every rank sees this folder with working locks, which a search needs",
            "Put --project on a shared filesystem that has flock, or use one node.",
            folder,
        )
