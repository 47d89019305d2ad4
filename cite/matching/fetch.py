"""Download a benchmark's photos from the addresses in its file. Many of those are dead."""

import ipaddress
import socket
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import requests

from cite.errors import PhotoError
from cite.images import read_photo
from cite.runtime import progress
from cite.storage import replacing

MAX_BYTES = 50 << 20
WAIT, WHOLE_WAIT = 10, 60  # seconds: for any answer, and for a whole photo
REDIRECTS = 5
AT_ONCE = 16


class Refused(Exception):
    """Says why, in a word or two that can be counted."""


def fetch_photos(urls: Mapping[Path, str], allow_private: bool = False) -> dict[str, int]:
    """Fetch those that are not there yet. Returns how many had each outcome."""

    def fetch(path: Path) -> str:
        try:
            contents = _download(urls[path], allow_private)
            with replacing(path) as partial:
                partial.write_bytes(contents)
                read_photo(partial)  # dead links often answer with a web page
        except Refused as error:
            return str(error)
        except PhotoError:
            return "not a photo"
        except OSError, ValueError:
            return "unreachable"
        return "fetched"

    wanted = [path for path in urls if not path.exists()]
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        outcomes = Counter(progress(pool.map(fetch, wanted), "Fetching", "photo", len(wanted)))
    finally:
        pool.shutdown(cancel_futures=True)
    return {"already there": len(urls) - len(wanted), **outcomes}


def _download(url: str, allow_private: bool) -> bytes:
    deadline = time.monotonic() + WHOLE_WAIT
    for _ in range(REDIRECTS + 1):
        _check_address(url, allow_private)
        with requests.get(url, timeout=WAIT, allow_redirects=False, stream=True) as response:
            if response.is_redirect:
                url = urljoin(url, response.headers["location"])
                continue
            if response.status_code != 200:
                raise Refused(f"HTTP {response.status_code}")
            contents = bytearray()
            for block in response.iter_content(1 << 12):
                contents += block
                if len(contents) > MAX_BYTES or time.monotonic() > deadline:
                    raise Refused("too large or too slow")
            return bytes(contents)
    raise Refused("too many redirects")


def _check_address(url: str, allow_private: bool) -> None:
    """The file is somebody else's, so it may not point into the user's own network."""
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise Refused("not a web address")
    found = () if allow_private else socket.getaddrinfo(address.hostname, None)
    if not all(ipaddress.ip_address(entry[4][0]).is_global for entry in found):
        raise Refused("a private address (see --allow-private)")
