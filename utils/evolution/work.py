"""Working on a search. Every rank, device and command takes its next job from the history, and waits for none."""

import dataclasses
import gc
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import filelock

from boxwright.utils.data import cache
from boxwright.utils.errors import Failure, InputError
from boxwright.utils.evolution import planning, results
from boxwright.utils.evolution.history import History, Job, Result
from boxwright.utils.evolution.space import Space
from boxwright.utils.evolution.trial import Train, Trial
from boxwright.utils.options.hyp import Hyp, as_options
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.system import console, files, processes
from boxwright.utils.system.dist import World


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
        self.folder = folder
        self.history = history
        self.config = config
        self.hyp = hyp
        self.train = train
        self.world = world
        self.stop = stop
        self.space = Space.from_dict(history.header["space"])
        self.own_genes = {name: getattr(hyp, name) for name in self.space.ranges}
        self.scratch = folder / ".trials"
        self.running: dict[str, tuple[Trial, filelock.BaseFileLock]] = {}  # by device
        self.told = set(history.results)
        self.ended_on: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self.inputs = [self._model_files(), *history.header["dataset"][1:]]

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
                self._record(device, result)
                self._release(device)
            for device in (device for device in devices if device not in self.running):
                self._start_next(device, neighbours=len(devices) * self.world.local_size)
            if ended:
                self._write_outputs()
        for key in [key for key in self.history.results if key not in self.told]:
            self.told.add(key)
            console.say(results.line(self.history.jobs[key], self.history.results[key], self.history))
        return bool(self.running) or any(self._open_jobs())

    def _open_jobs(self) -> Iterator[Job]:
        return planning.open_jobs(self.history, self.space, self.own_genes, self.config.seed)

    def _start_next(self, device: str, neighbours: int) -> None:
        """A job belongs to whoever holds its lock. One that was started, and that nobody holds, was cut off."""
        mine = [trial.job for trial, _ in self.running.values()]
        for job in self._open_jobs():
            place = self.scratch / f"{job.trial}-{job.repeat}"
            lock = files.lock(place.with_suffix(".lock"))
            if job in mine or not files.try_lock(lock):
                continue
            if job.key not in self.history.jobs:
                self.history.append("start", job=job)
            shutil.rmtree(place, ignore_errors=True)
            config = self._config_for(job, device, place)
            bars = planning.bars(self.history, job, self.space, config.epochs or 0)
            self.running[device] = Trial(job, self.train, config, bars, neighbours), lock
            return

    def _config_for(self, job: Job, device: str, place: Path) -> TrainOptions:
        genes: dict[str, Any] = job.genes
        return dataclasses.replace(
            self.config,
            **as_options(dataclasses.replace(self.hyp, **genes)),
            seed=job.seed,
            device=device,
            project=str(place.parent),
            name=place.name,
            exist_ok=True,
            resume="",
            noplots=True,
        )

    def _record(self, device: str, result: Result) -> None:
        trial, history = self.running[device][0], self.history
        if self._inputs(trial) not in (None, self.inputs):
            raise InputError(
                "the dataset, --cfg or --weights have changed during the search", "Put them back, and --resume."
            )
        beats = (planning.rank_key(result) > planning.rank_key(other) for _, other in history.trials)
        if not trial.job.repeat and result.status == "finished" and all(beats) and not self.config.nosave:
            (self.folder / "weights").mkdir(exist_ok=True)
            (trial.folder / "weights" / "best.pt").replace(self.folder / "weights" / "best.pt")
        history.append("end", key=trial.job.key, result=result)
        (keys := self.ended_on[device]).append(trial.job.key)
        if planning.hopeless([history.results[key] for key in keys], history.target):
            for key in (failed := keys[-planning.FAILURES_TO_GIVE_UP :]):
                history.append("again", key=key)
            self._write_outputs()
            count = console.count(len(failed), "trial")
            raise Failure(
                f"{count} in a row ended as '{result.status}' on {device}, so the search stops. "
                f"They are run again on --resume.\n{result.error}"
            )

    def _inputs(self, trial: Trial) -> list[str] | None:
        """What a trial has trained on, if it got that far. Another command may have scanned a changed dataset."""
        if not (summary := trial.folder / "dataset.json").exists():
            return None
        splits = json.loads(summary.read_bytes())["splits"]
        return [self._model_files(), *(splits[name]["fingerprint"] for name in ("train", "val"))]

    def _model_files(self) -> str:
        return cache.stamp([self.config.cfg, self.config.weights])

    def _release(self, device: str) -> None:
        trial, lock = self.running.pop(device)
        shutil.rmtree(trial.folder, ignore_errors=True)
        lock.release()

    def _write_outputs(self) -> None:
        files.sweep(self.folder, "*evolve*")
        results.write_tables(self.folder, self.history, self.space, self.hyp, self.config)
        if not self.config.noplots:
            results.draw(self.folder / "evolve.png", self.history, self.space)
            gc.collect()  # a figure is a cycle, and holds 8 MB of pixels until then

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
