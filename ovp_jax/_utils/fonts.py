"""Font fallback for user-supplied text in figures."""

import functools

from matplotlib import font_manager

from ovp_jax._utils.terminal import escape_control_characters

DEFAULT_FAMILY = "DejaVu Sans"  # Matplotlib includes it
# Last Resort draws one placeholder for an entire script, and the cm fonts have TeX's encodings.
_EXCLUDED_PREFIXES = ("Last Resort", ".LastResort", "cm")


def escape_missing_glyphs(text: str) -> str:
    """Returns `text` with an escape such as \\u732b for each character that no installed font can draw."""
    return "".join(c if _find_family(c) else ascii(c)[1:-1] for c in escape_control_characters(text))


def find_font_families(text: str) -> list[str]:
    """Returns the default font family, followed by any others that the characters of `text` need."""
    return list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, map(_find_family, text))]))


@functools.cache
def _find_family(character: str) -> str | None:
    if character.isascii():
        return DEFAULT_FAMILY
    return next((family for family in _list_families() if ord(character) in _get_code_points(family)), None)


@functools.cache
def _list_families() -> list[str]:
    fonts = font_manager.fontManager.ttflist
    names = {font.name for font in fonts if font.style == "normal" and font.weight == 400}
    return [DEFAULT_FAMILY, *sorted(name for name in names if not name.startswith(_EXCLUDED_PREFIXES))]


@functools.cache
def _get_code_points(family: str) -> frozenset[int]:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(font_manager.get_font(path).get_charmap())
