"""Which of a model's classes are which of a dataset's."""

from collections.abc import Sequence

from boxwright.models.transfer import match_names
from boxwright.utils.data.dataset import Dataset
from boxwright.utils.data.split import Split
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

_MOST_LISTED = 100


def match_classes(model_names: Sequence[str], dataset: Dataset, split: Split, single_class: bool) -> dict[int, int]:
    """The dataset's number for each of the model's classes that it has.

    A class that --classes has renamed or merged follows its labels.
    """
    if single_class:  # only the chosen classes become one, if the model tells them apart
        chosen = match_names(model_names, list(dataset.new_names)) if dataset.spec.classes else {}
        return dict.fromkeys(chosen or range(len(model_names)), 0)
    renamed = [name if name in dataset.names else dataset.new_names.get(name, name) for name in model_names]
    return _match_by_name(renamed, dataset.names, split)


def _match_by_name(model_names: Sequence[str], dataset_names: Sequence[str], split: Split) -> dict[int, int]:
    """What is left over on either side is told."""
    if _only_numbers_can_match(list(model_names), list(dataset_names)):
        console.notice("one side's classes have numbers for names, so they are matched by number.")
        return {number: number for number in range(len(model_names))}

    numbers = match_names(model_names, dataset_names)
    if not numbers:
        raise InputError(
            f"the model's classes ({console.listing(model_names)}) and the dataset's "
            f"({console.listing(dataset_names)}) share no name",
            "Name them alike in the dataset's yaml, or use --single-cls.",
        )
    labelled = {number for _, labels in split.chunks() for number in labels.trainable.classes.tolist()}
    unknown = [dataset_names[number] for number in sorted(labelled - set(numbers.values()))]
    if unknown:
        listing = console.listing(unknown, _MOST_LISTED)
        console.warn(f"the model does not know these classes, so their AP is 0: {listing}.")
    unwanted = [name for number, name in enumerate(model_names) if number not in numbers]
    if unwanted:
        listing = console.listing(unwanted, _MOST_LISTED)
        console.notice(
            f"these classes are not in the dataset, or not chosen, so their detections are dropped: {listing}."
        )
    return numbers


def _only_numbers_can_match(first: list[str], second: list[str]) -> bool:
    """Whether both have as many classes, and just one of them calls its classes 0, 1, 2..."""
    numerals = [str(number) for number in range(len(first))]
    return len(first) == len(second) and first != second and numerals in (first, second)
