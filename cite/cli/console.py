"""A user's mistake as a message without a traceback."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cite.errors import CiteError
from cite.logs import reporting


@contextmanager
def command() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with reporting(always=True):
            yield
    except (CiteError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
