"""Paths in object stores, through PyArrow's file systems, which are imported on first use.

A `StorePath` has those methods of `pathlib.Path` that leanrec calls. Code that would take
it for a local file fails at once.
"""

import functools
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from leanrec.errors import OptionError
from leanrec.uris import Uri, redacted

_READ_BYTES = 2**21  # of one request, for a reader that asks for a little at a time
_COPY_BYTES = 2**25
_MENDS = {
    "ACCESS_DENIED": "Check the credentials, and what they are allowed.",
    "INVALID_ACCESS_KEY_ID": "Check the credentials.",
    "SIGNATURE_DOES_NOT_MATCH": "Check the credentials.",
    "NETWORK_CONNECTION": "Check the endpoint and the network.",
    "NO_SUCH_BUCKET": "Check the bucket's name.",
}


class StoreError(OSError):
    """A store refused a request, or could not be reached."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.strerror = cause

    def __str__(self) -> str:
        return str(self.args[0])


@functools.lru_cache(maxsize=32)
def _file_system(root: Uri, process: int) -> tuple[Any, str]:
    """The store, and its own name for the root. A forked child makes its own connections."""
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(root.whole())


class _Reader(io.RawIOBase):
    """An object's bytes. A read is one request, which PyArrow repeats if the connection drops."""

    def __init__(self, path: "StorePath") -> None:
        self._path = path
        with path.asking("read") as (store, name):
            self._file = store.open_input_file(name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._path.asking("read"):
            return int(self._file.readinto(buffer))

    def readall(self) -> bytes:
        with self._path.asking("read"):
            return bytes(self._file.read())


@dataclass(frozen=True, repr=False)
class StorePath:
    """An object, or a folder of them. As text it has no credentials."""

    uri: Uri
    listed_as: str | None = field(default=None, compare=False)
    """`File` or `Directory` if a listing has told, which spares a request."""

    def __str__(self) -> str:
        return self.uri.public()

    def __fspath__(self) -> str:
        raise OptionError(f"{self} is in a store, and only a local path can be used here.")

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __lt__(self, other: "StorePath") -> bool:
        return self.parts < other.parts

    def __truediv__(self, name: str) -> "StorePath":
        return self._at(self._key / name)

    @property
    def _key(self) -> PurePosixPath:
        return PurePosixPath(self.uri.key)

    def _at(self, key: PurePosixPath, listed_as: str | None = None) -> "StorePath":
        return StorePath(self.uri._replace(key="/".join(key.parts)), listed_as)

    @property
    def parts(self) -> tuple[str, ...]:
        return self._key.parts

    @property
    def name(self) -> str:
        return self._key.name

    @property
    def suffix(self) -> str:
        return self._key.suffix

    @property
    def parent(self) -> "StorePath":
        return self._at(self._key.parent)

    def with_name(self, name: str) -> "StorePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "StorePath":
        return self._at(self._key.with_suffix(suffix))

    def expanduser(self) -> "StorePath":
        return self

    def _in_store(self) -> tuple[Any, str]:
        store, root = _file_system(self.uri._replace(key=""), os.getpid())
        return store, f"{root.rstrip('/')}/{self.uri.key}".rstrip("/") or root

    @contextmanager
    def asking(self, verb: str) -> Iterator[tuple[Any, str]]:
        """The file system, and this path's name there. Any failure becomes a `StoreError`."""
        import pyarrow as pa

        try:
            yield self._in_store()
        except FileNotFoundError:
            cause = "No such file or directory"
        except (OSError, ImportError, pa.ArrowException) as error:
            cause = redacted(str(error)).strip().rstrip(".")
            for secret in filter(None, self.uri.login.split(":", 1)):
                cause = cause.replace(secret, "***").replace(unquote(secret), "***")
            mend = next((mend for code, mend in _MENDS.items() if code in cause), "")
            cause = f"{cause}. {mend}".rstrip(". ")
        else:
            return
        raise StoreError(f"Cannot {verb} {self}: {cause}.", cause) from None

    def _kind(self) -> str:
        if self.listed_as:
            return self.listed_as
        with self.asking("reach") as (store, name):
            return str(store.get_file_info(name).type.name)

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        return self._kind() == "Directory"

    def stamp(self) -> tuple[Any, ...]:
        """It changes when the object does. Times are in whole seconds, so the ETag is in it too."""
        with self.asking("reach") as (store, name), store.open_input_file(name) as file:
            return file.size(), file.metadata().get("ETag") or store.get_file_info(name).mtime_ns

    def listing(self, recursive: bool = False) -> list["StorePath"]:
        """The files and folders in this folder, from every page of the store's answer."""
        from pyarrow.fs import FileSelector

        with self.asking("list") as (store, name):
            found = store.get_file_info(FileSelector(name, True, recursive))
        kinds = {one.path.removeprefix(name).lstrip("/"): one.type.name for one in found}
        return [self._at(self._key / below, kind) for below, kind in kinds.items()]

    def _matching(self, part: str) -> list["StorePath"]:
        """As in a shell, a wildcard passes over names that start with a dot."""
        if not set(part) & set("*?["):
            return [self / part]
        if part != "**":
            named = (path for path in self.listing() if fnmatchcase(path.name, part))
            return [path for path in named if part[0] == "." or path.name[0] != "."]
        depth = len(self.parts)
        below = self.listing(recursive=True)
        return [self, *(p for p in below if not any(n[0] == "." for n in p.parts[depth:]))]

    def glob(self, pattern: str) -> list["StorePath"]:
        """The paths below this folder that match. Only folders on the way are listed."""
        found = [self]
        for part in pattern.split("/"):
            folders = (path for path in found if path.listed_as != "File")
            found = [match for folder in folders for match in folder._matching(part)]
        return [path for path in found if path.exists()]

    def matches(self) -> list["StorePath"]:
        """The paths that this one stands for as a glob."""
        return self._at(PurePosixPath()).glob(self.uri.key)

    def open(self, mode: str = "rb", buffering: int = _READ_BYTES) -> Any:
        """A binary stream that can seek. To write, use `replacing`."""
        assert mode == "rb"
        return io.BufferedReader(_Reader(self), buffering) if buffering else _Reader(self)

    def read_bytes(self) -> bytes:
        return _Reader(self).readall()

    def unlink(self) -> None:
        with self.asking("delete") as (store, name):
            store.delete_file(name)

    def _draft(self) -> "StorePath":
        return self.with_name(f".{self.name[:100]}.{secrets.token_hex(4)}.tmp")

    def _put(self, source: IO[bytes]) -> None:
        store, name = self._in_store()
        with store.open_output_stream(name, compression=None) as stream:
            while block := source.read(_COPY_BYTES):
                stream.write(block)
                stream.flush()  # or all that the network has yet to take would wait in memory

    def check_writable(self) -> None:
        """Only writing shows whether the store allows it, so an empty draft is made and removed."""
        try:
            if not self.name or self.is_dir():
                raise OptionError(f"{self} is a folder. Give the name of a file to write.")
            draft = self._draft()
            with self.asking("write"):
                draft._put(io.BytesIO())
        except StoreError as error:
            raise OptionError(f"Cannot write {self}: {error.strerror}.") from None
        with suppress(StoreError):
            draft.unlink()

    def _publish(self, source: IO[bytes]) -> None:
        """S3 shows an upload only once it is whole. Other stores get a draft first."""
        with self.asking("write") as (store, name):
            if store.type_name == "s3":
                self._put(source)
                return
            draft = self._draft()
            try:
                draft._put(source)
                # Azure cannot rename a blob, and copies one as a whole.
                move = store.copy_file if store.type_name == "abfs" else store.move
                move(draft._in_store()[1], name)
            finally:
                with suppress(StoreError):
                    draft.unlink()

    @contextmanager
    def replacing(self) -> Iterator[Any]:
        """A temporary file, which becomes this object once the block has ended without an error."""
        import tempfile
        from concurrent.futures import ThreadPoolExecutor

        with tempfile.TemporaryFile(prefix="leanrec-") as spool:
            yield spool
            spool.seek(0)
            # PyArrow commits a stream that is dropped half written. Ctrl-C reaches no other thread.
            with ThreadPoolExecutor(1) as uploader:
                uploader.submit(self._publish, spool).result()


Location = Path | StorePath


def as_path(given: str | os.PathLike[str]) -> Location:
    """A URI as a path in its store, and anything else as a local path."""
    if isinstance(given, StorePath):
        return given
    uri = Uri.parse(os.fspath(given))
    if uri is None:
        return Path(given)
    if uri.scheme == "file":
        return Path(unquote(os.fspath(given).partition("://")[2].removeprefix("localhost")))
    return StorePath(uri)


def shown(given: str | os.PathLike[str]) -> str:
    """A path as the user wrote it, but for any credentials."""
    path = as_path(given)
    return str(path) if isinstance(path, StorePath) else os.fspath(given)


def same_file(one: Location, other: Location) -> bool:
    """Whether two paths of files that exist lead to the same one."""
    if isinstance(one, Path) and isinstance(other, Path):
        return one.samefile(other)
    if isinstance(one, Path) or isinstance(other, Path):
        return False
    bare = (path.uri._replace(login="", options=()) for path in (one, other))
    return len(set(bare)) == 1


@contextmanager
def local_file(path: Location) -> Iterator[Path]:
    """The file itself or, for one in a store, a temporary copy."""
    if isinstance(path, Path):
        yield path
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="leanrec-") as folder:
        copy = Path(folder) / "copy"
        with path.open(buffering=0) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target, _COPY_BYTES)
        yield copy
