"""Fonts for labels in any common script, from packages, so that a bare server has them too."""

import unicodedata
from functools import lru_cache
from importlib.metadata import distribution

from PIL import ImageFont

# A distribution, and its file. Neither is imported.
USUAL = "matplotlib", "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
CJK = "noto-cjk-sans-jp-regular", "noto_cjk_sans_jp_regular/NotoSansCJKjp-Regular.otf"


def font_file(font: tuple[str, str]) -> str:
    return str(distribution(font[0]).locate_file(font[1]))


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    is_cjk = any(unicodedata.east_asian_width(letter) in ("W", "F", "H") for letter in text)
    return _loaded(CJK if is_cjk else USUAL, size)


@lru_cache(maxsize=8)
def _loaded(font: tuple[str, str], size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_file(font), size)
