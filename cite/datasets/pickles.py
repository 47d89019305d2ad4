"""Load the pickles that data sets come in, so that they can run no code."""

import io
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cite.datasets.files import WRONG_SHAPE
from cite.errors import CiteError, reason

TORCH_HEADERS = 3  # pickles before the contents, in a file from PyTorch 1.5 or earlier
NUMBER_TYPES = ("i2", "i4", "i8", "u2", "u4", "u8", "f4", "f8")
LOAD_ERRORS = (pickle.UnpicklingError, EOFError, OSError, KeyError, *WRONG_SHAPE)


class PlainUnpickler(pickle.Unpickler):
    """Builds lists, dicts, strings and numbers. Anything else would need `find_class`."""

    def __init__(self, stream: io.BytesIO, errors: str) -> None:
        # One wrong byte in a place of the memo would make Python 3.14 allocate gigabytes.
        start, size = stream.tell(), len(stream.getvalue())
        for opcode, place, _ in pickletools.genops(stream):
            if opcode.name.endswith("PUT") and place > size:  # type: ignore[operator]
                raise pickle.UnpicklingError("it is damaged")
        stream.seek(start)
        super().__init__(stream, encoding="utf-8", errors=errors)

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


class NumberUnpickler(PlainUnpickler):
    """Also takes NumPy's numbers and arrays, through stand-ins that only read their bytes."""

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case "numpy", "dtype":
                return _NumberType
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Numbers
            case "numpy.core.multiarray", "scalar":
                return lambda kind, data: kind.numbers(data)[0]
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _: text.encode("latin-1")
        return super().find_class(module, name)


class _NumberType:
    def __init__(self, code: str, *_: object) -> None:
        if code not in NUMBER_TYPES:
            raise pickle.UnpicklingError(f"it has an array of {code}, and only numbers are loaded")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def numbers(self, data: bytes | str) -> list[float]:
        raw = data.encode(errors="surrogateescape") if isinstance(data, str) else data  # Python 2
        return np.frombuffer(raw, self.dtype).tolist()


class _Numbers:
    def __init__(self, *_: object) -> None:
        self.values: list[float] = []

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, kind, _, data = state
        self.values = kind.numbers(data)

    def __iter__(self) -> Iterator[float]:
        return iter(self.values)


def load_plain_pickle(path: Path) -> Any:
    try:
        return PlainUnpickler(io.BytesIO(path.read_bytes()), "replace").load()
    except LOAD_ERRORS as error:
        raise CiteError(f"{path} is not a refs file: {reason(error)}.") from error


def load_saved_list(path: Path) -> list[Any]:
    """A list from `torch.save`. PyTorch's restricted loader takes only the newer of its formats."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                top = archive.namelist()[0].partition("/")[0]
                stream, count = io.BytesIO(archive.read(f"{top}/data.pkl")), 1
        else:
            stream, count = io.BytesIO(path.read_bytes()), TORCH_HEADERS + 1
        for _ in range(count):
            contents = NumberUnpickler(stream, "surrogateescape").load()
    except (*LOAD_ERRORS, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise CiteError(f"{path} is not a list that CITE can load: {reason(error)}.") from error
    if not isinstance(contents, list):
        raise CiteError(f"{path} holds no list.")
    return contents
