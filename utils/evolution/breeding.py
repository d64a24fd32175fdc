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
    elite_count, gene_count = elite.shape
    parents = elite[random.integers(elite_count, size=PARENTS)]
    is_mutated: Array = random.random(size=(gene_count,)) < MUTATION_CHANCE
    is_mutated[random.integers(gene_count)] = True  # at least one, so that no child repeats its parents
    steps = np.where(is_mutated, random.normal(0, MUTATION_SIZE, gene_count), 0)
    child: Array = (parents.mean(0) + steps).clip(0, 1)
    return child
