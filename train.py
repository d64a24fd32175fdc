"""Train a detector: options, then parts, then the epoch loop. With --evolve, a search runs that loop many times."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from boxwright import val
from boxwright.models.detector import Detector
from boxwright.models.inference.predictor import Predictor
from boxwright.models.inference.suppression import Suppression
from boxwright.models.prepare import Start, prepare
from boxwright.models.weights import restore
from boxwright.utils import errors
from boxwright.utils.data.dataset import Dataset
from boxwright.utils.data.samples.batches import TrainingBatches, ValidationBatches
from boxwright.utils.data.samples.loader import Loader
from boxwright.utils.data.samples.sampler import Epoch, class_weights
from boxwright.utils.errors import Diverged, InputError, OutOfMemory
from boxwright.utils.evaluation.metrics import Metrics
from boxwright.utils.evolution.driver import ModelFacts, is_search, search
from boxwright.utils.options import cli
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.plugin import load_plugin
from boxwright.utils.report import lines, plots
from boxwright.utils.report.board import Board
from boxwright.utils.run import resume
from boxwright.utils.run.batch_size import choose_batch_size, out_of_memory
from boxwright.utils.run.feed import Feed, conclude_check, open_dataset, survey
from boxwright.utils.run.folder import RunFolder, open_run
from boxwright.utils.run.hyps import load_hyp
from boxwright.utils.system import console, dist, files, hardware, processes
from boxwright.utils.system.dist import World
from boxwright.utils.system.processes import Stop
from boxwright.utils.training.assembly import build_step
from boxwright.utils.training.calibration import NormCalibration, batches_needed
from boxwright.utils.training.checkpoint import load_into, state_of
from boxwright.utils.training.guard import Advice, Guard
from boxwright.utils.training.network import Execution
from boxwright.utils.training.progress import Best, Progress
from boxwright.utils.training.recipe import Recipe
from boxwright.utils.training.state import TrainingState
from boxwright.utils.training.step import Step

OnEpoch = Callable[[dict[str, float | None], Path], None]


@dataclass
class Run:
    """The parts of a run, as `assemble` puts them together."""

    config: TrainOptions
    world: World
    folder: RunFolder
    stop: Stop
    box_counts: list[int]  # by class, in train
    recipe: Recipe
    feed: Feed
    loader: Loader[TrainingBatches]
    val_loader: Loader[ValidationBatches]
    state: TrainingState
    step: Step
    guard: Guard
    best: Best
    predictor: Predictor  # which follows the averaged weights

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @functools.cached_property
    def calibration(self) -> NormCalibration:
        """The same batches in every epoch and after a resume: the first of the run, without their mosaics."""
        count = batches_needed(self.recipe.norm_batches, self.recipe.batch_size // self.world.size)
        keys = [(Epoch(0, mosaic=False), number) for number in range(count)]
        return NormCalibration(self.loader.batches(keys), self.step.device)


class Stopped(Exception):
    """All ranks have agreed to stop, for the reason that `Stop` gave."""


def train(config: TrainOptions, world: World, on_epoch: OnEpoch | None, stop: Stop) -> Path:
    """One run, from its options to its reports. Returns its folder."""
    devices = world.devices(config.device)
    world.connect(devices[0])
    with ExitStack() as stack:
        folder = stack.enter_context(open_run(config, world))
        static_shapes = not config.varying_shapes
        stack.enter_context(hardware.configured(devices[0], world.cpus, config.deterministic, static_shapes))
        run = assemble(config, world, devices, folder, stop, stack)
        if run is None:
            return folder.path
        stack.enter_context(stop.listening())
        try:
            fit(run, on_epoch)
            finish(run)
        except Stopped as stopped:
            checkpoint(run)
            advice = f"Go on with: {folder.resume_command}"
            if stopped.args[0] != processes.OUT_OF_TIME:
                raise processes.interrupted(stopped.args[0], advice) from None
            folder.set_status("stopped", "--time has run out")
            console.say(f"--time has run out after {console.count(run.progress.steps, 'step')}. {advice}")
        except Diverged:
            checkpoint(run)  # of the last healthy state, which the guard has gone back to
            raise
        except (MemoryError, RuntimeError) as error:
            if isinstance(errors.as_failure(error), OutOfMemory):
                again = "start again with" if config.nosave and not folder.saved else folder.resume_command
                raise out_of_memory(run.recipe.batch_size, world, again) from None
            raise
    return folder.path


def assemble(
    config: TrainOptions,
    world: World,
    devices: list[torch.device],
    folder: RunFolder,
    stop: Stop,
    stack: ExitStack,
) -> Run | None:
    """Build the parts, and say what they are. With --check, report on the data instead."""
    device, saved = devices[0], folder.saved
    precision = hardware.select_precision(config.amp, device)
    lines.machine(devices, precision, world.size)
    dataset = open_dataset(config, world, saved)
    train_split, val_split = dataset.splits["train"], dataset.splits["val"]
    if saved:
        hyp, hyp_name = Hyp(**saved["training"]["hyp"]), "as saved"
    else:
        hyp, hyp_name = load_hyp(config, len(train_split))
    model = restore(saved, load_plugin(config.plugin)) if saved else build_model(config, hyp, dataset)
    model.data = config.data
    model.to(device, memory_format=torch.channels_last).freeze(config.freeze)  # type: ignore[call-overload]
    config = dataclasses.replace(config, imgsz=model.image_size)
    summary = survey(dataset, config, folder)
    batch_size = choose_batch_size(config, hyp, model, len(train_split), devices, world, precision)
    config = dataclasses.replace(config, batch_size=batch_size)
    assert config.epochs is not None
    recipe = Recipe(hyp, config.epochs, batch_size, len(train_split), config.cos_lr)
    feed = Feed(dataset, config, recipe, model.stride, world, device)
    if world.is_main and not saved and not config.noplots:
        feed.draw(folder.path, summary)
    if config.check:
        conclude_check(dataset, config, folder)
        return None

    loader, val_loader = stack.enter_context(feed.training()), stack.enter_context(feed.validation())
    execution = Execution(devices, world, config.sync_bn, config.compile, config.varying_shapes)
    graphs = execution.choose_graphs(config.graphs, model)
    state, step = build_step(model, model.build_loss(hyp), recipe, execution, graphs, precision)
    stack.callback(step.graphs.clear)
    if config.nan_to_zero:
        step.zero_nans()
    guard = Guard(step, state, train_split, may_switch_precision=config.amp == "auto")
    best = Best()

    derived = recipe.derived(step.loss.weights)
    lines.model(model.spec.name, len(model.layers) + 1, model.parameter_count, model.image_size)
    lines.recipe(hyp_name, derived | {"CUDA graphs": graphs.description})
    circumstances = resume.circumstances(train_split, val_split, world, torch.get_num_threads())
    if saved:
        saved_state = folder.saved_state()
        load_into({"guard": guard.record, "best": best}, saved_state)
        if guard.may_switch_precision and guard.record.safer_precision:
            step.use_precision(guard.record.safer_precision)
        state.load_state_dict(saved_state)
        resume.adapt(saved["training"], circumstances, recipe, config, state.progress, best)
    state.take_snapshot()
    choices = {"amp": precision, "cache": feed.cache, "workers": feed.workers}
    folder.describe(config, hyp, choices, derived, circumstances, devices)
    box_counts = list(summary["splits"]["train"]["boxes_per_class"].values())
    predictor = Predictor(state.ema.model, device, suppression=Suppression.for_metrics(config.metric_cap))
    return Run(
        config, world, folder, stop, box_counts, recipe, feed, loader, val_loader, state, step, guard, best, predictor
    )


def build_model(config: TrainOptions, hyp: Hyp, dataset: Dataset) -> Detector:
    start = Start(
        config.cfg, config.weights, config.imgsz, config.seed, not config.noautoanchor, load_plugin(config.plugin)
    )
    return prepare(start, hyp, dataset)


def model_facts(config: TrainOptions, hyp: Hyp, dataset: Dataset) -> ModelFacts:
    """What a search needs to know of the model that its trials will build."""
    model = build_model(config, hyp, dataset)
    digest = model.architecture_digest()
    digest.update(files.sha256(Path(config.weights).expanduser()).encode() if config.weights else b"")
    return ModelFacts(model.head.hyp_group, model.image_size, digest.hexdigest())


def fit(run: Run, on_epoch: OnEpoch | None) -> None:
    """The epoch loop. After a rollback, `progress` points to an earlier place, and the loop goes on from there."""
    config, progress, folder = run.config, run.progress, run.folder
    folder.set_status("running", epoch=progress.epoch)
    checkpoint(run, periodic=True)
    folder.writer.wait()  # a disk that cannot take a checkpoint shows now, and no worker is forked in mid-write
    console.say(f"{'Resuming' if folder.saved else 'Training'} in {folder.path}")
    if hint := lines.pretraining_hint(config.weights, config.data, run.recipe.image_count):
        console.notice(hint)
    with closing(Board(folder.path, progress.epoch, run.world.is_main and not config.evolve)) as board:
        while progress.epoch < run.recipe.epochs and not run.best.is_stale(config.patience):
            started = time.perf_counter()
            if not train_epoch(run) or not follow(run, run.guard.review_epoch()):
                continue
            run.feed.wait.review(time.perf_counter() - started, progress.data_wait)
            row = end_epoch(run)
            board.add(row)
            lines.epoch(row, run.recipe.epochs, is_best=run.best.epoch == row["epoch"])
            if on_epoch and run.world.is_main:
                folder.writer.wait()  # it may read the epoch's files
                on_epoch(dict(row), folder.path)


def train_epoch(run: Run) -> bool:
    """Train to the end of the epoch. Returns False if the run is rolled back before that."""
    progress, recipe, guard = run.progress, run.recipe, run.guard
    epoch = recipe.epoch(progress.epoch, progress.class_weights)
    first = progress.position // recipe.batch_size
    following = recipe.epoch(epoch.number + 1, progress.class_weights)
    stream = run.loader.batches(
        ((epoch, number) for number in range(first, recipe.batches)),
        then=((following, number) for number in range(recipe.batches)),
    )
    title = f"Epoch {epoch.number + 1}/{recipe.epochs}"
    with console.progress(title, recipe.batches, initial=first, unit="batch") as bar:
        for numbers in recipe.steps(epoch.number, first):
            started = time.perf_counter()
            batches = list(itertools.islice(stream, len(numbers)))
            progress.data_wait += time.perf_counter() - started

            run.world.seed(run.config.seed, epoch.number, numbers.start)
            rates = guard.slowed(recipe.rates(epoch.number, numbers[-1]))
            outcome = run.step(batches, rates, recipe.ema_decay(progress.steps + 1), guard.ceiling)
            progress.count(outcome, recipe.hyp.clip_norm)
            progress.position = numbers.stop * recipe.batch_size
            if not follow(run, guard.review_step(outcome, batches)):
                return False

            bar.set_postfix_str(lines.losses(progress.mean_losses(list(run.step.loss.weights))), refresh=False)
            bar.update(len(numbers))
            run.folder.writer.check()
            reason, is_due = run.world.max(run.stop.reason(), run.folder.checkpoint_is_due)
            if reason:
                raise Stopped(reason)
            if is_due:
                run.folder.writer.wait()
                checkpoint(run, periodic=True)
    return True


def follow(run: Run, advice: Advice) -> bool:
    """Do as the guard advises. Returns False if that is to roll back."""
    match advice:
        case Advice.TAKE_SNAPSHOT:
            run.state.take_snapshot()
        case Advice.SWITCH_PRECISION:
            run.step.use_precision(run.guard.record.safer_precision)
        case Advice.ROLL_BACK:
            run.state.roll_back()
            run.guard.review_rollback()
    return advice != Advice.ROLL_BACK


def end_epoch(run: Run) -> dict[str, float | None]:
    """Validate if it is time to, keep the best weights, and checkpoint. Returns the epoch's row of results."""
    config, progress, recipe, ema = run.config, run.progress, run.recipe, run.state.ema
    epoch, done = progress.epoch, progress.epoch + 1
    is_validated = done == recipe.epochs or (not config.noval and done % config.val_period == 0)
    is_kept = config.save_period > 0 and epoch % config.save_period == 0
    run.folder.writer.wait()  # for the last epoch's files, so that no more than one epoch's wait in memory
    if is_validated or is_kept:
        run.calibration.estimate(ema.model, run.step.precision)
        # Statistics that were just estimated are pooled. Of running ones, rank 0's count.
        run.world.blend(ema.statistics, 1 / run.world.size if recipe.norm_batches else run.world.is_main)
    metrics = validate(run, ema.model) if is_validated else None
    if metrics and run.best.improve(metrics.fitness, epoch):
        run.folder.save_weights("best.pt", ema.model.describe(), ema.state_dict(), epoch)
    if is_kept:
        run.folder.save_weights(f"epoch{epoch}.pt", ema.model.describe(), ema.state_dict(), epoch)
    if metrics and config.image_weights:
        progress.class_weights = class_weights(run.box_counts, metrics.average_precision[:, 0].mean(1))

    rates = run.guard.slowed(recipe.rates(epoch, recipe.batches - 1))
    row = progress.close_epoch(list(run.step.loss.weights), metrics, rates, run.folder.seconds)
    checkpoint(run, periodic=True)
    run.folder.set_status("running", epoch=done)
    return row


def validate(run: Run, model: Detector, timed: bool = False) -> Metrics:
    def stopping() -> int:
        return run.world.relay("stop", run.stop.reason())

    run.predictor.load_weights(model)
    cap = run.config.metric_cap
    metrics = val.evaluate(
        run.predictor, run.val_loader, run.world, cap=cap, loss=run.step.loss, interrupt=stopping, timed=timed
    )
    if metrics is None:
        raise Stopped(stopping())
    return metrics


def checkpoint(run: Run, periodic: bool = False) -> None:
    """Write `last.pt` and `results.csv`: behind training if it goes on. A trial of a search writes neither."""
    if run.config.evolve:
        return
    if periodic and run.config.nosave:
        run.folder.write_results(run.progress.rows)
    elif run.world.is_main:
        is_trusted = not run.guard.in_doubt and run.state.is_finite()
        state = run.state.state_dict() if is_trusted else run.state.snapshot
        records = state_of({"guard": run.guard.record, "best": run.best})
        run.folder.save_last(run.state.ema.model.describe(), state | records)
    if not periodic:
        run.folder.writer.wait()
        run.world.barrier()  # no rank may leave, and so have torchrun end the others, while rank 0 writes


def finish(run: Run) -> None:
    """Report on `best.pt` as val.py would, and say what to do next."""
    config, folder, progress = run.config, run.folder, run.progress
    if config.nosave:
        checkpoint(run)
    if config.evolve:
        return
    reason = f"no better fitness for --patience {config.patience}" if progress.epoch < run.recipe.epochs else ""
    lines.ending(progress.epoch, folder.seconds, reason, run.best.epoch)
    metrics = validate(
        run, restore(run.world.decide(folder.read_best), load_plugin(config.plugin)).to(run.step.device), timed=True
    )
    if run.world.is_main:
        val.write_reports(folder.path, metrics, run.predictor, run.val_loader.maker, pictures=not config.noplots)
        if not config.noplots:
            plots.results(folder.path / "results.png", progress.rows)
    if config.nan_to_zero:
        console.say(f"--nan-to-zero has replaced {int(run.world.sum(run.step.zeroed)):,} values in this launch.")
    folder.set_status("finished", reason)
    images = Path(run.val_loader.maker.store.split.path(0)).parent
    lines.what_next(folder.best, images, lines.pretraining_hint(config.weights, config.data, run.recipe.image_count))


def run(on_epoch: OnEpoch | None = None, **options: Any) -> Path:
    """Train, or search with `evolve=N`. The options are the flags' names. Returns the run's folder.

    `on_epoch` is called on rank 0 after each epoch, with its row of `results.csv` and the run's folder.
    """
    with dist.join() as world:
        given = resume.given_options(options)
        stop = Stop(given.get("time"))
        if world.decide(lambda: is_search(given)):
            if on_epoch:
                raise InputError("on_epoch cannot follow trials, which are other processes", "Read evolve.csv.")
            return search(given, world, stop, train, model_facts)
        return train(world.decide(lambda: resume.resolve(given)), world, on_epoch, stop)


def main() -> None:
    cli.main(TrainOptions, run)


if __name__ == "__main__":
    main()
