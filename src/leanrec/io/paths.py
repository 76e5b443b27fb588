"""The files that a path, a folder or a glob stands for, and the format that a name asks for."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

from leanrec.errors import DataError, OptionError
from leanrec.storage.atomic import check_writable
from leanrec.stores import (
    Location,
    StoreError,
    StorePath,
    as_path,
    same_file,
    shown,
)
from leanrec.uris import STORES

PARQUET = {".parquet", ".pq", ".parq"}
JSON = {".jsonl", ".ndjson", ".json"}
LIBFM = {".libfm", ".libffm", ".ffm", ".libsvm", ".svm"}
DATA = PARQUET | JSON | LIBFM | {".csv", ".tsv", ".tab"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_log = logging.getLogger(__name__)


def codec(path: Location) -> str | None:
    """The compression that the file's name says it has, as Arrow names it."""
    return _CODECS.get(path.suffix.lower())


def suffix(path: Location) -> str:
    """The file ending that names the format, under any such as `.gz`."""
    return (path.with_suffix("") if codec(path) else path).suffix.lower()


def is_data_name(name: str) -> bool:
    """Whether the text ends as the name of a data file does, or is the path of a folder or file."""
    if isinstance(path := as_path(name), StorePath):  # an ID may be a web address
        return path.uri.scheme in STORES
    ends_so = name.lower().endswith(tuple(one + end for one in DATA for end in ("", *_CODECS)))
    return ends_so or (Path(name).name != name and bool(glob.glob(name)))  # noqa: PTH207


def _matches(path: Location) -> list[Any]:
    if isinstance(path, StorePath):
        return sorted(path.matches())
    return sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)


def files(pattern: str | os.PathLike[str]) -> list[Location]:
    """The files that a path, a folder or a glob stands for, in the order of their names."""
    try:
        return _files(as_path(pattern).expanduser(), shown(pattern))
    except StoreError as error:
        raise DataError(str(error)) from None


def _files(path: Location, pattern: str) -> list[Location]:
    if path.is_dir():
        below = path.rglob("*") if isinstance(path, Path) else path.listing(recursive=True)
        depth = len(path.parts)
        found: list[Any] = [
            file
            for file in below
            if file.is_file()
            and not any(part.startswith((".", "_")) for part in file.parts[depth:])
        ]
        data = [file for file in found if suffix(file) in DATA] or found
        if left := sorted(set(found) - set(data)):
            _log.info("Not read, by its file ending: %s", ", ".join(file.name for file in left))
        if not data:
            raise DataError(f"The folder {pattern} holds no data files.")
        return sorted(data)
    if path.is_file():
        return [path]
    if path.exists():
        raise DataError(f"{pattern} is a pipe or a device. Save its rows to a file first.")
    if not (matches := _matches(path)):
        raise DataError(f"There is no file or folder {pattern}. Check the path.")
    return list(dict.fromkeys(file for match in matches for file in files(match)))


def patterns(data: Any) -> list[Any]:
    """The paths that `data` gives, or none if it holds the rows themselves."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def all_files(data: Any) -> list[Location]:
    """The files that rows come from, if they come from any."""
    return [file for pattern in patterns(data) for file in files(pattern)]


def check_output(path: Location, *inputs: Any) -> None:
    """Refuse an output that cannot be written, or that would replace one of the inputs."""
    check_writable(path)
    if path.exists() and any(same_file(path, file) for data in inputs for file in all_files(data)):
        raise OptionError(f"{path} is also an input. Write to another file.")
