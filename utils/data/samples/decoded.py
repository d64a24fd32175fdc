"""The decoded images that a worker keeps for later samples, where there is no cache. They never change a sample."""

from collections.abc import Collection

from boxwright.utils.boxes import Array


class DecodedImages:
    """Images by their number in the split, oldest first, within a budget of bytes."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self.byte_count = 0
        self._images: dict[int, Array] = {}

    def get(self, image: int) -> Array | None:
        return self._images.get(image)

    def add_as_newest(self, image: int, pixels: Array, most: int) -> None:
        """Keep an image in place of the oldest ones, so that there are no more than `most`."""
        self._drop(image)
        self._keep(image, pixels)
        while len(self._images) > most or self.byte_count > self.budget:
            self._drop(next(iter(self._images)))

    def add_if_room(self, image: int, pixels: Array) -> None:
        """For images that are wanted in turns. The oldest is then wanted next, so dropping it would lose them all."""
        if image not in self._images and self.byte_count + pixels.nbytes <= self.budget:
            self._keep(image, pixels)

    def keep_only(self, wanted: Collection[int]) -> None:
        for image in self._images.keys() - wanted:
            self._drop(image)

    def _keep(self, image: int, pixels: Array) -> None:
        self._images[image] = pixels
        self.byte_count += pixels.nbytes

    def _drop(self, image: int) -> None:
        if image in self._images:
            self.byte_count -= self._images.pop(image).nbytes
