"""Writing a file so that a failure leaves the old one as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from leanrec.errors import OptionError
from leanrec.stores import StorePath, as_path


def check_writable(given: str | os.PathLike[str]) -> None:
    """Refuse an output path now, and not after the work is done."""
    path = as_path(given)
    if isinstance(path, StorePath):
        path.check_writable()
        return
    target = path.resolve()
    if target.is_dir():
        raise OptionError(f"{path} is a folder. Give the name of a file to write.")
    if not target.parent.is_dir():
        raise OptionError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not _is_stream(path) and not os.access(target.parent, os.W_OK):
        raise OptionError(f"Cannot write {path}: the folder {target.parent} is read-only.")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def replacing(given: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of the `given` one once the block has ended without an error."""
    path = as_path(given)
    if isinstance(path, StorePath):
        with path.replacing() as stream:
            yield stream
        return
    check_writable(path)
    if _is_stream(path):  # a pipe or a device must be written to, not replaced
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
