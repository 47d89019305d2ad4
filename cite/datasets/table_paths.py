"""Find the photo that a table names, though the table may come from another computer."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from cite.words import normalise


@dataclass
class PhotoFinder:
    folders: list[Path]
    listings: dict[Path, dict[str, list[Path]]] = field(default_factory=dict)

    def find(self, name: str) -> Path:
        """The photo's file or, if there is none, where it was expected."""
        parts = name.split("/")
        absolute = not parts[0] or parts[0].endswith(":")
        ends = ["/".join(parts[start:]) for start in range(len(parts) if absolute else 1)]
        places = [folder / end for end in ends for folder in self.folders]
        for place in places:
            if place.is_file():
                return place
        # Windows and macOS ignore letter case in names, and macOS splits accents off letters.
        for place in places:
            for folder in (place.parent, Path(unicodedata.normalize("NFD", str(place.parent)))):
                if len(matches := self._listing(folder).get(normalise(place.name), [])) == 1:
                    return matches[0]
        return places[0]

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self.listings:
            listing = defaultdict(list)
            for path in folder.iterdir() if folder.is_dir() else ():
                listing[normalise(path.name)].append(path)
            self.listings[folder] = listing
        return self.listings[folder]
