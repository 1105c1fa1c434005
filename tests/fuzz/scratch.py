"""Files for targets, which take no fixtures because the fuzzer calls them too."""

import functools
import tempfile
from pathlib import Path


@functools.cache
def _kept():
    return tempfile.TemporaryDirectory(prefix="gateway-fuzz-")


def folder():
    return Path(_kept().name)


def saved(content, name="input"):
    path = folder() / name
    path.unlink(missing_ok=True)  # some file systems sync a file that is written over
    path.write_bytes(content)
    return path
