"""The pictures of `worst/`: an image with its mistakes marked, and beside it close-ups of a few of them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from boxwright.utils import images
from boxwright.utils.boxes import Array, Detections, areas
from boxwright.utils.data.split import Labels, Split
from boxwright.utils.errors import InputError
from boxwright.utils.evaluation.mistakes import Mistakes, Pair, pair_up
from boxwright.utils.report.close_ups import LABEL_COLOUR, LINE_HEIGHT, MODEL_COLOUR, PAPER, WHITE, View, caption

PATTERN = "[0-9][0-9]_*.jpg"
WORDS = {"found": "found", "missed": "missed", "false": "false positive", "wrong_class": "wrong class"}

_COLOURS = {"found": (20, 200, 60), "missed": LABEL_COLOUR, "false": MODEL_COLOUR, "wrong_class": (255, 90, 220)}
_IMAGES = 16
_MOST_STEM = 60  # characters of an image's name in that of its picture
_WHOLE_SIDE = 880  # pixels, as are the following
_CLOSE_UP_SIDE = 240
_GAP = 10
_HEADER_HEIGHT = LINE_HEIGHT + 2 * _GAP
_CARD_WIDTH = _CLOSE_UP_SIDE + _GAP
_CARD_HEIGHT = _CLOSE_UP_SIDE + 2 * LINE_HEIGHT + _GAP
_COLUMNS = 2  # of close-ups
_LEAST_ROWS = 2


@dataclass(frozen=True)
class Scene:
    """One image with its labels and detections, and how they pair up."""

    pixels: Array
    truths: Labels
    found: Detections
    pairs: Sequence[Pair]

    def box(self, pair: Pair) -> Array:
        """The detection's, or the label's where there is none."""
        box: Array = self.truths.boxes[pair.truth] if pair.detection is None else self.found.boxes[pair.detection]
        return box


def choose(mistakes: Mistakes) -> list[int]:
    """The images that get a picture, worst first."""
    counts = mistakes.by_image
    return [image for image in mistakes.worst_first()[:_IMAGES] if counts[image]]


def write_pictures(
    folder: Path, split: Split, mistakes: Mistakes, found: Mapping[int, Detections], class_count: int
) -> None:
    """A picture's number is its image's row in `images.csv`. An image that cannot be read gets none."""
    for rank, image in enumerate(choose(mistakes), 1):
        if image not in found:
            continue
        path, truths = Path(split.path(image)), split.labels(image)
        with suppress(InputError):
            scene = Scene(images.read(path), truths, found[image], pair_up(found[image], truths, class_count))
            picture = draw(scene, mistakes.names, mistakes.confidence)
            images.write(folder / f"{rank:02}_{path.stem[:_MOST_STEM]}.jpg", picture)


def draw(scene: Scene, names: Sequence[str], confidence: float) -> Array:
    """The counts in their colours, the whole image, and as many numbered close-ups as fit beside it."""
    whole = View.whole(scene.pixels, _WHOLE_SIDE)
    _mark(whole, scene, width=2)
    rows = max(round(whole.picture.height / _CARD_HEIGHT), _LEAST_ROWS)
    enlarged = list(itertools.islice(_telling_mistakes(scene), rows * _COLUMNS))

    cards_left = whole.picture.width + 2 * _GAP
    width = max(cards_left + _COLUMNS * _CARD_WIDTH, _WHOLE_SIDE)
    sheet = Image.new("RGB", (width, _HEADER_HEIGHT + max(whole.picture.height + _GAP, rows * _CARD_HEIGHT)), PAPER)
    counts = Counter(pair.outcome for pair in scene.pairs)
    legend = [(f"{word}: {counts[outcome]:,}      ", _COLOURS[outcome]) for outcome, word in WORDS.items()]
    sheet.paste(caption([*legend, (f"at confidence {confidence:g}", WHITE)], width), (_GAP, _GAP))
    for number, pair in enumerate(enlarged):
        whole.tag(scene.box(pair), str(number + 1))
        row, column = divmod(number, _COLUMNS)
        corner = (cards_left + column * _CARD_WIDTH, _HEADER_HEIGHT + row * _CARD_HEIGHT)
        sheet.paste(_card(scene, pair, number + 1, names), corner)
    sheet.paste(whole.picture, (_GAP, _HEADER_HEIGHT))
    return np.asarray(sheet)


def _mark(view: View, scene: Scene, width: int) -> None:
    """What was found in thin lines, and the mistakes over them."""
    for pair in sorted(scene.pairs, key=lambda pair: pair.outcome != "found"):
        view.outline(scene.box(pair), _COLOURS[pair.outcome], 1 if pair.outcome == "found" else width)


def _telling_mistakes(scene: Scene) -> Iterator[Pair]:
    """Each kind in turn: the most confident of the wrong detections, and the largest of the missed objects."""

    def prominence(pair: Pair) -> float:
        return float(areas(scene.box(pair)[None])[0] if pair.detection is None else scene.found.scores[pair.detection])

    ordered = sorted(scene.pairs, key=prominence, reverse=True)
    kinds = [[pair for pair in ordered if pair.outcome == outcome] for outcome in ("wrong_class", "false", "missed")]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds)))


def _card(scene: Scene, pair: Pair, number: int, names: Sequence[str]) -> Image.Image:
    """A close-up of one mistake in bold, with its neighbours in thin lines, and what it is."""
    box, colour = scene.box(pair), _COLOURS[pair.outcome]
    view = View.around(scene.pixels, box[None], _CLOSE_UP_SIDE)
    _mark(view, scene, width=1)
    view.outline(box, colour, 3, outside=2)

    classes = [] if pair.truth is None else [names[pair.true_class]]
    if pair.detection is not None:
        classes.append(f"{names[pair.predicted]} {scene.found.scores[pair.detection]:.2f}")
    card = Image.new("RGB", (_CLOSE_UP_SIDE, _CARD_HEIGHT), PAPER)
    card.paste(view.picture)
    title = [(f"{number}. ", WHITE), (WORDS[pair.outcome], colour)]
    for line, parts in enumerate([title, [(" taken for ".join(classes), WHITE)]]):
        card.paste(caption(parts, _CLOSE_UP_SIDE), (0, view.picture.height + 2 + line * LINE_HEIGHT))
    return card
