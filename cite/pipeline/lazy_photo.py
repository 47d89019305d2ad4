"""A photo that several encoders may want, decoded at most once, and only if one of them does."""

from functools import cached_property
from os import PathLike
from pathlib import Path

from PIL import Image

from cite.errors import PhotoError
from cite.images import PhotoLike, read_photo
from cite.storage import file_digest


class LazyPhoto:
    def __init__(self, source: PhotoLike) -> None:
        self.source = source
        self.path = Path(source) if isinstance(source, str | PathLike) else None
        self.name = self.path.stem if self.path else "<a photo's name>"
        self.image: Image.Image | None = None

    @cached_property
    def digest(self) -> str | None:
        """Without a file there is no key, and nothing is cached."""
        try:
            return file_digest(self.path) if self.path else None
        except OSError as error:
            raise PhotoError(f"Cannot read {self.path}: {error.strerror}.") from error

    def read(self) -> Image.Image:
        self.image = self.image or read_photo(self.source)
        return self.image
