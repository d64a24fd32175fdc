"""Making the next trial from those so far: selection, crossover and mutation, in coordinates from 0 to 1."""

import numpy as np

from ..boxes import Array

PARENTS = 4
MUTATION_CHANCE = 0.5  # of each gene
MUTATION_SIZE = 0.15


def breed(ranked: Array, random: np.random.Generator) -> Array:
    """A child of the (trials, genes) population, which is sorted best first."""
    count, genes = ranked.shape
    elite = ranked[: max(min(count // 4, 12), 1)]
    parents = elite[random.integers(len(elite), size=PARENTS)]
    child = parents.mean(0)
    mutated = random.random(genes) < MUTATION_CHANCE
    mutated[random.integers(genes)] = True
    result: Array = (child + mutated * random.normal(0, MUTATION_SIZE, genes)).clip(0, 1)
    return result
