"""Font fallback for user-supplied labels, because the default font lacks Chinese, Devanagari and other scripts."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from probing.reporting.text.formatting import truncate_label

_DEFAULT_FONT = "DejaVu Sans"
# The Latin subset of the default font is much faster to embed in a PDF. See static/vendor/README.md.
FONT_FAMILIES = ["DejaVu Sans Latin", _DEFAULT_FONT]
font_manager.fontManager.addfont(Path(__file__).parents[1] / "static" / "vendor" / "DejaVuSansLatin.ttf")


def format_figure_label(label: object, max_length: int = 60) -> str:
    """Truncate `label`, and transliterate to ASCII each character that no installed font contains."""
    text = truncate_label(label, max_length)
    return "".join(character if _find_font(character) else anyascii(character) for character in text)


def set_fallback_fonts(figure: Figure) -> None:
    """Add fallback fonts to each text of `figure` that contains characters outside the default font."""
    for text in figure.findobj(Text):
        fallbacks = {_find_font(character) or _DEFAULT_FONT for character in text.get_text()} - {_DEFAULT_FONT}
        if fallbacks:
            text.set_fontfamily([_DEFAULT_FONT, *sorted(fallbacks)])


@cache
def _find_font(character: str) -> str | None:
    """Return the name of an installed font that contains `character`, preferring the default and sans-serif fonts."""
    if character.isascii():
        return _DEFAULT_FONT
    regular_fonts = {
        font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)
    }
    for name in sorted(regular_fonts, key=lambda name: (name != _DEFAULT_FONT, "Sans" not in name, name)):
        with suppress(OSError, RuntimeError):  # The font file was deleted, or contains only bitmaps.
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[name])))
            # The Last Resort font maps every character to a placeholder glyph.
            if "lastresort" not in name.lower().replace(" ", "") and font.get_char_index(ord(character)):
                return name
    return None
