"""Text rendering, with font fallback.

OpenCV's built-in font has Latin, Cyrillic, Hebrew and Arabic. Other scripts need a system font.
"""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache, partial

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_Renderer = Callable[[str, int], Image.Image]

# Pillow looks these names up in the system's font directories.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "NanumGothic.ttf"),  # Linux
    *("NotoSansThai-Regular.ttf", "NotoSansDevanagari-Regular.ttf"),
    "Arial Unicode.ttf",  # macOS
    *(
        "segoeui.ttf",
        "malgun.ttf",
        "msyh.ttc",
        "YuGothM.ttc",
        "LeelawUI.ttf",
        "Nirmala.ttc",
    ),  # Windows
)
_MISSING_CHARACTER = "\U0010fffd"
_LINE_HEIGHT, _BASELINE = 1.36, 1.03  # Multiples of the font size.
_FONT_WEIGHT = 500


def can_render_text(text: str) -> bool:
    """Return whether an installed font has a glyph for every character of `text`."""
    return _find_renderer(_get_non_ascii_characters(text)) is not None


@lru_cache(maxsize=1024)
def render_text(text: str, font_size: int) -> Image.Image:
    """Return the alpha mask of one line, whose height depends only on `font_size`.

    Requires `can_render_text(text)`.
    """
    renderer = _find_renderer(_get_non_ascii_characters(text))
    assert renderer is not None
    return renderer(unicodedata.normalize("NFC", text), font_size)


def _get_non_ascii_characters(text: str) -> frozenset[str]:
    return frozenset(c for c in unicodedata.normalize("NFC", text) if not c.isascii())


@cache
def _find_renderer(characters: frozenset[str]) -> _Renderer | None:
    if not characters:
        return _render_with_opencv
    if any(unicodedata.category(character) == "Cs" for character in characters):
        return None  # A byte of a file name that was not UTF-8, which OpenCV cannot be given.
    renderers: list[_Renderer] = [partial(_render_with_pillow, name) for name in _SYSTEM_FONTS]
    for renderer in _render_with_opencv, *renderers:
        try:
            # A font draws the same glyph for every character that it lacks.
            missing_glyph = renderer(_MISSING_CHARACTER, 16)
        except OSError:  # This font is not installed.
            continue
        if all(renderer(character, 16) != missing_glyph for character in characters):
            return renderer
    return None


def _render_with_opencv(text: str, font_size: int) -> Image.Image:
    font = cv2.FontFace("sans")
    width = cv2.getTextSize((0, 0), text, (0, 0), font, font_size, _FONT_WEIGHT)[2]
    alpha = np.zeros((round(_LINE_HEIGHT * font_size), max(width, 1)), np.uint8)
    cv2.putText(
        alpha, text, (0, round(_BASELINE * font_size)), (255,), font, font_size, _FONT_WEIGHT
    )
    return Image.fromarray(alpha)


def _render_with_pillow(font_name: str, text: str, font_size: int) -> Image.Image:
    font = _load_system_font(font_name, font_size)
    alpha = Image.new("L", (round(font.getlength(text)) + 1, round(_LINE_HEIGHT * font_size)))
    ImageDraw.Draw(alpha).text((0, round(_BASELINE * font_size)), text, 255, font, anchor="ls")
    return alpha


_load_system_font = lru_cache(maxsize=16)(ImageFont.truetype)
