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

from boxwright import models, utils, val

console, data, report, training = utils.console, utils.data, utils.report, utils.training

OnEpoch = Callable[[dict[str, float | None], Path], None]


@dataclass
class Run:
    """The parts of a run, as `assemble` puts them together."""

    config: utils.TrainOptions
    world: utils.World
    folder: utils.training.RunFolder
    stop: utils.processes.Stop
    box_counts: list[int]  # by class, in train
    recipe: utils.training.Recipe
    feed: utils.training.Feed
    loader: utils.data.Loader[utils.data.TrainingBatches]
    val_loader: utils.data.Loader[utils.data.ValidationBatches]
    state: utils.training.TrainingState
    step: utils.training.Step
    guard: utils.training.Guard
    best: utils.training.Best
    predictor: models.Predictor  # which follows the averaged weights

    @property
    def progress(self) -> utils.training.Progress:
        return self.state.progress

    @functools.cached_property
    def calibration(self) -> utils.training.NormCalibration:
        """The same batches in every epoch and after a resume: the first of the run, without their mosaics."""
        count = training.calibration.batches_needed(self.recipe.norm_batches, self.recipe.batch_size // self.world.size)
        keys = [(data.Epoch(0, mosaic=False), number) for number in range(count)]
        return training.NormCalibration(self.loader.batches(keys), self.step.device)


class Stopped(Exception):
    """All ranks have agreed to stop, for the reason that `Stop` gave."""


def train(config: utils.TrainOptions, world: utils.World, on_epoch: OnEpoch | None, stop: utils.processes.Stop) -> Path:
    """One run, from its options to its reports. Returns its folder."""
    devices = world.devices(config.device)
    world.connect(devices[0])
    with ExitStack() as stack:
        folder = stack.enter_context(training.open_run(config, world))
        static_shapes = not config.varying_shapes
        stack.enter_context(utils.hardware.configured(devices[0], world.cpus, config.deterministic, static_shapes))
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
            if stopped.args[0] != utils.processes.OUT_OF_TIME:
                raise utils.processes.interrupted(stopped.args[0], advice) from None
            folder.set_status("stopped", "--time has run out")
            console.say(f"--time has run out after {console.count(run.progress.steps, 'step')}. {advice}")
        except utils.errors.Diverged:
            checkpoint(run)  # of the last healthy state, which the guard has gone back to
            raise
        except (MemoryError, RuntimeError) as error:
            if isinstance(utils.errors.as_failure(error), utils.errors.OutOfMemory):
                again = "start again with" if config.nosave and not folder.saved else folder.resume_command
                raise training.out_of_memory(run.recipe.batch_size, world, again) from None
            raise
    return folder.path


def assemble(
    config: utils.TrainOptions,
    world: utils.World,
    devices: list[torch.device],
    folder: utils.training.RunFolder,
    stop: utils.processes.Stop,
    stack: ExitStack,
) -> Run | None:
    """Build the parts, and say what they are. With --check, report on the data instead."""
    device, saved = devices[0], folder.saved
    precision = utils.hardware.select_precision(config.amp, device)
    report.lines.machine(devices, precision, world.size)
    dataset = training.open_dataset(config, world, saved)
    train_split, val_split = dataset.splits["train"], dataset.splits["val"]
    if saved:
        hyp, hyp_name = utils.Hyp(**saved["training"]["hyp"]), "as saved"
    else:
        hyp, hyp_name = utils.hyp.load_hyp(config, len(train_split))
    model = models.restore(saved) if saved else models.prepare(config, hyp, dataset)
    model.data = config.data
    model.to(device, memory_format=torch.channels_last).freeze(config.freeze)  # type: ignore[call-overload]
    config = dataclasses.replace(config, imgsz=model.image_size)
    summary = training.survey(dataset, config, folder)
    batch_size = training.choose_batch_size(config, hyp, model, len(train_split), devices, world, precision)
    config = dataclasses.replace(config, batch_size=batch_size)
    assert config.epochs is not None
    recipe = training.Recipe(hyp, config.epochs, batch_size, len(train_split), config.cos_lr)
    feed = training.Feed(dataset, config, recipe, model.stride, world, device)
    if world.is_main and not saved and not config.noplots:
        feed.draw(folder.path, summary)
    if config.check:
        training.conclude_check(dataset, config, folder)
        return None

    loader, val_loader = stack.enter_context(feed.training()), stack.enter_context(feed.validation())
    execution = training.Execution(devices, world, config.sync_bn, config.compile, config.varying_shapes)
    graphs = execution.choose_graphs(config.graphs, model)
    state, step = training.build_step(model, models.build_loss(model, hyp), recipe, execution, graphs, precision)
    stack.callback(step.graphs.clear)
    if config.nan_to_zero:
        step.zero_nans()
    guard = training.Guard(step, state, train_split, may_switch_precision=config.amp == "auto")
    best = training.Best()

    derived = recipe.derived(step.loss.gains)
    report.lines.model(model.spec.name, len(model.layers) + 1, model.parameter_count, model.image_size)
    report.lines.recipe(hyp_name, derived | {"CUDA graphs": graphs.description})
    circumstances = training.resume.circumstances(train_split, val_split, world, torch.get_num_threads())
    if saved:
        saved_state = folder.saved_state()
        training.checkpoint.load_into({"guard": guard.record, "best": best}, saved_state)
        if guard.may_switch_precision and guard.record.safer_precision:
            step.use_precision(guard.record.safer_precision)
        state.load_state_dict(saved_state)
        training.resume.adapt(saved["training"], circumstances, recipe, config, state.progress, best)
    state.take_snapshot()
    choices = {"amp": precision, "cache": feed.cache, "workers": feed.workers}
    folder.describe(config, hyp, choices, derived, circumstances, devices)
    box_counts = list(summary["splits"]["train"]["boxes_per_class"].values())
    predictor = models.Predictor(state.ema.model, device, suppression=models.Suppression.for_metrics(config.metric_cap))
    return Run(
        config, world, folder, stop, box_counts, recipe, feed, loader, val_loader, state, step, guard, best, predictor
    )


def fit(run: Run, on_epoch: OnEpoch | None) -> None:
    """The epoch loop. After a rollback, `progress` points to an earlier place, and the loop goes on from there."""
    config, progress, folder = run.config, run.progress, run.folder
    folder.set_status("running", epoch=progress.epoch)
    checkpoint(run, periodic=True)
    folder.writer.wait()  # a disk that cannot take a checkpoint shows now, and no worker is forked in mid-write
    console.say(f"{'Resuming' if folder.saved else 'Training'} in {folder.path}")
    if hint := report.lines.pretraining_hint(config, run.recipe.image_count):
        console.notice(hint)
    with closing(report.Board(folder.path, progress.epoch, run.world.is_main and not config.evolve)) as board:
        while progress.epoch < run.recipe.epochs and not run.best.is_stale(config.patience):
            started = time.perf_counter()
            if not train_epoch(run) or not follow(run, run.guard.review_epoch()):
                continue
            run.feed.wait.review(time.perf_counter() - started, progress.data_wait)
            row = end_epoch(run)
            board.add(row)
            report.lines.epoch(row, run.recipe.epochs, is_best=run.best.epoch == row["epoch"])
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

            bar.set_postfix_str(report.lines.losses(progress.mean_losses(list(run.step.loss.gains))), refresh=False)
            bar.update(len(numbers))
            run.folder.writer.check()
            reason, is_due = run.world.max(run.stop.reason(), run.folder.checkpoint_is_due)
            if reason:
                raise Stopped(reason)
            if is_due:
                run.folder.writer.wait()
                checkpoint(run, periodic=True)
    return True


def follow(run: Run, advice: utils.training.Advice) -> bool:
    """Do as the guard advises. Returns False if that is to roll back."""
    match advice:
        case training.Advice.TAKE_SNAPSHOT:
            run.state.take_snapshot()
        case training.Advice.SWITCH_PRECISION:
            run.step.use_precision(run.guard.record.safer_precision)
        case training.Advice.ROLL_BACK:
            run.state.roll_back()
            run.guard.review_rollback()
    return advice != training.Advice.ROLL_BACK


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
        progress.class_weights = data.class_weights(run.box_counts, metrics.average_precision[:, 0].mean(1))

    rates = run.guard.slowed(recipe.rates(epoch, recipe.batches - 1))
    row = progress.close_epoch(list(run.step.loss.gains), metrics, rates, run.folder.seconds)
    checkpoint(run, periodic=True)
    run.folder.set_status("running", epoch=done)
    return row


def validate(run: Run, model: models.Detector, timed: bool = False) -> utils.evaluation.Metrics:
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
        records = training.checkpoint.state_of({"guard": run.guard.record, "best": run.best})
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
    report.lines.ending(progress.epoch, folder.seconds, reason, run.best.epoch)
    metrics = validate(run, models.restore(run.world.decide(folder.read_best)).to(run.step.device), timed=True)
    if run.world.is_main:
        val.write_reports(folder.path, metrics, run.predictor, run.val_loader.maker, pictures=not config.noplots)
        if not config.noplots:
            report.plots.results(folder.path / "results.png", progress.rows)
    if config.nan_to_zero:
        console.say(f"--nan-to-zero has replaced {int(run.world.sum(run.step.zeroed)):,} values in this launch.")
    folder.set_status("finished", reason)
    images = Path(run.val_loader.maker.store.split.path(0)).parent
    report.lines.what_next(folder.best, images, report.lines.pretraining_hint(config, run.recipe.image_count))


def run(on_epoch: OnEpoch | None = None, **options: Any) -> Path:
    """Train, or search with `evolve=N`. The options are the flags' names. Returns the run's folder.

    `on_epoch` is called on rank 0 after each epoch, with its row of `results.csv` and the run's folder.
    """
    with utils.dist.join() as world:
        given = training.resume.given_options(options)
        stop = utils.processes.Stop(given.get("time"))
        if world.decide(lambda: utils.evolution.is_search(given)):
            if on_epoch:
                raise utils.InputError("on_epoch cannot follow trials, which are other processes", "Read evolve.csv.")
            return utils.evolution.search(given, world, stop, train, models.summarise)
        return train(world.decide(lambda: training.resume.resolve(given)), world, on_epoch, stop)


def main() -> None:
    utils.cli.main(utils.TrainOptions, run)


if __name__ == "__main__":
    main()
