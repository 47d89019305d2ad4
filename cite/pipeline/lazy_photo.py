"""A photo that several encoders may want, decoded at most once, and only if one of them does."""

from pathlib import Path

from PIL import Image

from cite.errors import PhotoError
from cite.images import fit_longer_side, read_photo
from cite.storage import file_digest

Source = Path | Image.Image  # a file, or what `read_photo` gave


class LazyPhoto:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.digest = None  # without a file there is no key, and nothing is cached
        self.copies: dict[int, Image.Image] = {}
        if isinstance(source, Path):
            try:
                self.digest = file_digest(source)
            except OSError as error:
                raise PhotoError(f"Cannot read {source}: {error.strerror}.") from error
        self.name = source.stem if isinstance(source, Path) else "<a photo's name>"

    def read(self) -> Image.Image:
        if isinstance(self.source, Path):
            self.source = read_photo(self.source)
        return self.source

    def at_most(self, side: int) -> Image.Image:
        if side not in self.copies:
            whole = self.read()
            self.copies[side] = fit_longer_side(whole, side) if max(whole.size) > side else whole
        return self.copies[side]
