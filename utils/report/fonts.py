"""Finding a font that has every character of a class's name."""

import functools
from contextlib import suppress
from pathlib import Path

from boxwright.utils.system import console


@functools.cache
def font_for(text: str) -> str | None:
    """The file of a font that can draw this text, if the machine has one."""
    import matplotlib
    from matplotlib import font_manager

    usual = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if _covers(usual, text):
        return usual
    for file in sorted(font_manager.findSystemFonts()):
        if _covers(file, text):
            return file
    console.notice(
        f"no font here can draw '{text}', so pictures spell it as {text!a}. Install one, such as Noto Sans CJK."
    )
    return None


def legible(text: str) -> str:
    """The text, or its escapes where it would be drawn as empty boxes."""
    is_plain = text.isascii() and text.isprintable()
    if is_plain or font_for(text):
        return text
    return ascii(text)[1:-1]  # without the quotes


def _covers(file: str, text: str) -> bool:
    from matplotlib import ft2font

    with suppress(RuntimeError, OSError):  # a bitmap font, or a damaged one
        font = ft2font.FT2Font(file)
        return all(font.get_char_index(ord(character)) for character in text)
    return False
