"""Progress to standard error, and a user's mistake as a message without a traceback."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cite.errors import CiteError

# Lightning's advice on loader workers and logging intervals does not fit batches of cached rows.
QUIET_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*in eval mode at the start of training",  # a backbone that is fine-tuned is meant to be
    ".*smaller than the logging interval",
)


@contextmanager
def command() -> Iterator[None]:
    log = logging.getLogger("cite")
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for pattern in QUIET_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    try:
        yield
    except (CiteError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    finally:
        log.removeHandler(handler)
