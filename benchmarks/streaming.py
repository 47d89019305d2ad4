"""The memory of `cite detect --labels` as it goes through a large folder. Linux only.

python benchmarks/streaming.py PHOTOS [COUNT]
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import finish, print_hardware, report

from cite.images import photos_in

PARTS = 10


def main(source, count=1000):
    print_hardware()
    photos = photos_in(Path(source))[: int(count)]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "photos")).mkdir()
        for number, photo in enumerate(photos):
            (folder / f"{number}{photo.suffix}").symlink_to(photo.absolute())
        command = ["cite", "detect", folder, "person", "dog", "--labels", Path(scratch, "out")]
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL)
        held = []
        while process.poll() is None:
            with suppress(TypeError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                held.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 2**20)
            time.sleep(1)
    if process.returncode:
        sys.exit(process.returncode)
    part = len(held) // PARTS
    early, late = max(held[part : 2 * part]), max(held[-part:])
    report(f"{len(photos):,} photos: the second tenth of the time", early, "GB")
    report("  the last tenth", late, "GB", at_most=round(1.1 * early, 2))
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
