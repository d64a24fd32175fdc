"""Making the next trial from those so far: selection, crossover and mutation, in coordinates from 0 to 1."""

import numpy as np

from boxwright.utils.boxes import Array

PARENTS = 3
ELITE_SHARE, LARGEST_ELITE = 0.25, 6
MUTATION_CHANCE = 0.3  # of each gene
MUTATION_SIZE = 0.15


def elite_size(trials: int) -> int:
    """How many of the best trials may be parents."""
    return max(min(round(ELITE_SHARE * trials), LARGEST_ELITE), 1)


def breed(elite: Array, random: np.random.Generator) -> Array:
    """A child of the (trials, genes) elite, which is sorted best first."""
    count, genes = elite.shape
    child = elite[random.integers(count, size=PARENTS)].mean(0)
    mutated: Array = random.random(size=(genes,)) < MUTATION_CHANCE
    mutated[random.integers(genes)] = True
    result: Array = (child + mutated * random.normal(0, MUTATION_SIZE, genes)).clip(0, 1)
    return result
