"""What to train next, and what to recommend in the end. Both are functions of the history."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxwright.utils.evolution import pruning
from boxwright.utils.evolution.breeding import breed, elite_size
from boxwright.utils.evolution.history import History, Job, Result
from boxwright.utils.evolution.space import Genes, Space

CONFIRM_FROM = 20  # trials; a smaller search cannot afford retrainings
FAILURES_TO_GIVE_UP = 3
_OWN_DOING = ("finished", "stopped_early", "diverged")
_SEEDS = 2**32
_REPEAT_SEEDS = 1_000_000  # far from the seeds of any trial
# Student's t for 95% one-sided, by the number of paired seeds.
_CRITICAL = {2: 6.314, 3: 2.920, 4: 2.353, 5: 2.132}


@dataclass(frozen=True)
class Recommendation:
    job: Job
    verdict: str


def ranked(history: History) -> list[tuple[Job, Result]]:
    """The trials, best first. One that was stopped early comes after all that got further."""
    return sorted(history.trials, key=lambda trial: rank_key(trial[1]), reverse=True)


def rank_key(result: Result) -> tuple[bool, int, float]:
    return result.status == "finished", result.epochs if result.status == "stopped_early" else 0, result.fitness or 0


def open_jobs(history: History, space: Space, own: Genes, seed: int) -> Iterator[Job]:
    """What is left to do, most urgent first: jobs that were started, a new trial, and at last the retrainings."""
    yield from (job for key, job in history.jobs.items() if key not in history.results)
    number = next(number for number in range(len(history.jobs) + 1) if (number, 0) not in history.jobs)
    if number < history.target:
        yield Job(
            number,
            0,
            _new_genes(history, space, own, np.random.default_rng([seed, number])) if number else own,
            (seed + number) % _SEEDS,
        )
    elif len(history.trials) >= history.target:
        for repeat in range(1, _repeats(history.target) + 1):
            jobs = (
                Job(job.trial, repeat, job.genes, (seed + _REPEAT_SEEDS + repeat) % _SEEDS)
                for job in _finalists(history)
            )
            yield from (job for job in jobs if job.key not in history.jobs)


def bars(history: History, job: Job, space: Space, epochs: int) -> pruning.Curve:
    """What a job must reach on its way. The user's own recipe and the retrainings always run to their end."""
    may_stop = space.stop_early and job.trial and not job.repeat
    return pruning.thresholds([result.curve for _, result in history.trials], epochs) if may_stop else {}


def hopeless(latest: list[Result], target: int) -> bool:
    """Whether a device's latest trainings have all failed in one way that their genes cannot explain."""
    ways = {(result.status, result.error.rpartition("\n")[2][:40]) for result in latest[-FAILURES_TO_GIVE_UP:]}
    return len(latest) >= min(FAILURES_TO_GIVE_UP, target) and len(ways) == 1 and ways.pop()[0] not in _OWN_DOING


def recommend(history: History) -> Recommendation | None:
    """The best recipe so far: by the retrainings once they are all there, and until then by a single seed."""
    finished = [(job, result) for job, result in ranked(history) if result.status == "finished"]
    if not finished:
        return None
    finalists, repeats = _finalists(history), list(range(1, _repeats(history.target) + 1))
    ended = {repeat: [history.results.get((job.trial, repeat)) for job in finalists] for repeat in repeats}
    # A seed on which the machine failed a finalist says nothing about the recipes.
    repeats = [repeat for repeat, results in ended.items() if all(r and r.status in _OWN_DOING for r in results)]
    if not finalists or not all(map(all, ended.values())) or len(repeats) < 2:
        job, result = finished[0]
        return Recommendation(
            job,
            f"Trial {job.trial} is the best, with fitness {result.fitness:.4f} on one seed. That is not confirmed, "
            "and may be luck.",
        )

    scores = {job.trial: [history.results[job.trial, repeat].fitness or 0 for repeat in repeats] for job in finalists}
    winner = max(finalists, key=lambda job: sum(scores[job.trial]))
    own = f"your own recipe's {statistics.mean(scores[0]):.4f}"
    if not winner.trial:
        return Recommendation(winner, f"There is no gain: on {len(repeats)} fresh seeds, no trial beats {own}.")
    gains = [new - old for new, old in zip(scores[winner.trial], scores[0], strict=True)]
    gain, spread = statistics.mean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
    measured = (
        f"On {len(repeats)} fresh seeds, "
        f"trial {winner.trial} has fitness {statistics.mean(scores[winner.trial]):.4f} against {own}"
    )
    judgement = (
        "a gain"
        if gain > _CRITICAL[len(gains)] * spread
        else "no gain beyond the noise between seeds, with a difference"
    )
    return Recommendation(winner, f"{measured}: {judgement} of {gain:.4f} +- {spread:.4f} (standard error).")


def retrainings(history: History) -> int:
    """How many there will be, at most."""
    return (_challengers(history.target) + 1) * _repeats(history.target) if history.target >= CONFIRM_FROM else 0


def _new_genes(history: History, space: Space, own: Genes, random: np.random.Generator) -> Genes:
    best = [job.genes for job, _ in ranked(history)] or [own]
    elite = np.array([space.encode(genes) for genes in best[: elite_size(len(best))]])
    tried = [job.genes for job in history.jobs.values()]
    children = (space.decode(breed(elite, random)) for _ in range(100))
    return next((genes for genes in children if genes not in tried), own)


def _finalists(history: History) -> list[Job]:
    """The user's own recipe and the best few trials, once a search that is large enough has all its trials."""
    if history.target < CONFIRM_FROM or len(history.trials) < history.target:
        return []
    best = [job for job, result in ranked(history) if job.trial and result.status == "finished"]
    return [history.jobs[0, 0], *best[: _challengers(history.target)]]


def _challengers(target: int) -> int:
    return 2 if target < 100 else 4


def _repeats(target: int) -> int:
    return 3 if target < 200 else 5
