"""The files that a path, a folder or a glob stands for, and the format that a name asks for."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

from leanrec.errors import DataError, OptionError
from leanrec.storage.atomic import check_writable

PARQUET = {".parquet", ".pq", ".parq"}
JSON = {".jsonl", ".ndjson", ".json"}
LIBFM = {".libfm", ".libffm", ".ffm", ".libsvm", ".svm"}
_DATA = PARQUET | JSON | LIBFM | {".csv", ".tsv", ".tab"}

_log = logging.getLogger(__name__)


def is_gzip(path: Path) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.suffix.lower() == ".gz"


def suffix(path: Path) -> str:
    """The file ending that names the format, under any `.gz`."""
    return (path.with_suffix("") if is_gzip(path) else path).suffix.lower()


def is_data_name(name: str) -> bool:
    """Whether the text ends as the name of a data file does, or is the path of a folder or file."""
    ends_so = name.lower().removesuffix(".gz").endswith(tuple(_DATA))
    return ends_so or (Path(name).name != name and bool(glob.glob(name)))  # noqa: PTH207


def files(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that a path, a folder or a glob stands for, in the order of their names."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        found = [
            file
            for file in path.rglob("*")
            if file.is_file()
            and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
        data = [file for file in found if suffix(file) in _DATA] or found
        if left := sorted(set(found) - set(data)):
            _log.info("Not read, by its file ending: %s", ", ".join(file.name for file in left))
        if not data:
            raise DataError(f"The folder {pattern} holds no data files.")
        return sorted(data)
    if path.is_file():
        return [path]
    if path.exists():
        raise DataError(f"{pattern} is a pipe or a device. Save its rows to a file first.")
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
    if not matches:
        raise DataError(f"There is no file or folder {pattern}. Check the path.")
    return list(dict.fromkeys(file for match in matches for file in files(match)))


def patterns(data: Any) -> list[Any]:
    """The paths that `data` gives, or none if it holds the rows themselves."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def all_files(data: Any) -> list[Path]:
    """The files that rows come from, if they come from any."""
    return [file for pattern in patterns(data) for file in files(pattern)]


def check_output(path: Path, *inputs: Any) -> None:
    """Refuse an output that cannot be written, or that would replace one of the inputs."""
    check_writable(path)
    if path.exists() and any(path.samefile(file) for data in inputs for file in all_files(data)):
        raise OptionError(f"{path} is also an input. Write to another file.")
