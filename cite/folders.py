"""The one way to walk a folder: links are followed, and loops are survived."""

import os
from collections.abc import Iterator
from contextlib import suppress
from heapq import heappop, heappush
from os import PathLike
from pathlib import Path

HIDDEN = (".", "__MACOSX")

type Folder = str | PathLike[str]


def entries(folder: Folder) -> Iterator[os.DirEntry[str]]:
    """Without hidden ones. A folder that cannot be read, such as a disk's lost+found, has none."""
    with suppress(OSError), os.scandir(folder) as found:
        yield from (entry for entry in found if not entry.name.startswith(HIDDEN))


def subfolders(folder: Folder) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if _is_folder(entry))


def walk(folder: Folder, once: bool = True) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each file in and under a folder, with its relative name, in no set order.

    A folder that several paths lead to is read `once`, by the one with the fewest links, or by all.
    """
    waiting: list[tuple[int, str, str, set[str]]] = [(0, "", os.fspath(folder), set())]
    while waiting:
        links, above, path, seen = heappop(waiting)
        if (real := os.path.realpath(path)) in seen:
            continue
        seen = seen if once else set(seen)
        seen.add(real)
        for entry in entries(path):
            name = above + entry.name
            if _is_folder(entry):
                heappush(waiting, (links + entry.is_symlink(), f"{name}/", entry.path, seen))
            else:
                yield name, entry


def files_under(folder: Folder) -> list[str]:
    """Their relative names, in order. In a data set, each path to a file may say something."""
    return sorted((name for name, _ in walk(folder, once=False)), key=lambda name: name.split("/"))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a link that leads only to itself
        return entry.is_dir()
    return False
