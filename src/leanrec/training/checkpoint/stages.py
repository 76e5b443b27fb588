"""A folder that keeps the state of each stage of training, so that no stage is run twice."""

import hashlib
import json
import math
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from leanrec.errors import ModelFileError
from leanrec.host import paging
from leanrec.storage.atomic import replacing
from leanrec.stores import Location, local_file

State = dict[str, Any]
"""Arrays by name and, under `notes`, anything that JSON can hold."""

BULK = "bulk/"
"""Arrays whose names start so may be too large to be in memory together."""

_PAGED_BYTES = 2**24
_LEAST_SECONDS = 1
_SAVING_SHARE = 0.05  # of the time


def _write_array(member: IO[bytes], array: np.ndarray) -> None:
    if not paging.is_paged(array):
        npy.write_array(member, array)
        return
    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
    for block in paging.blocks(array):
        member.write(array[block].tobytes())


def _read_array(arrays: NpzFile, name: str) -> np.ndarray:
    """A very large one is paged: memory may hold only the table that is trained."""
    assert arrays.zip
    if arrays.zip.getinfo(f"{name}.npy").file_size < _PAGED_BYTES:
        return arrays[name]
    with arrays.zip.open(f"{name}.npy") as member:
        npy.read_magic(member)
        shape, by_columns, dtype = npy.read_array_header_1_0(member)
        array = paging.mapped(shape[::-1] if by_columns else shape, dtype)
        for part in map(array.__getitem__, paging.blocks(array)):
            part[:] = np.frombuffer(member.read(part.nbytes), dtype).reshape(part.shape)
    return array.T if by_columns else array


def write_state(path: Location, state: State) -> None:
    """Write all or nothing, as a zip of `.npy` arrays, each with its CRC."""
    arrays: dict[str, Any] = {
        name: value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        for name, value in state.items()
    }
    arrays["notes"] = np.frombuffer(json.dumps(state["notes"]).encode(), np.uint8)
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(member, np.asanyarray(array))


@contextmanager
def stored_arrays(path: Location) -> Iterator[NpzFile]:
    """The arrays that `write_state` wrote. Each is read when it is asked for."""
    # A zip file that cannot be read is called damaged, so one in a store is fetched first.
    with local_file(path) as local:
        try:
            with local.open("rb") as stream, np.load(stream) as arrays:
                yield arrays
        except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
            raise ModelFileError(
                f"{path} is damaged. Restore it, or delete it and train again."
            ) from None


def read_state(path: Location) -> State | None:
    """What `write_state` wrote, but for its `BULK`, or None if there is no such file."""
    if not path.exists():
        return None
    with stored_arrays(path) as arrays:
        state = {name: _read_array(arrays, name) for name in arrays if not name.startswith(BULK)}
        return state | {"notes": json.loads(arrays["notes"].tobytes())}


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries, with `prefix/` before each name."""
    return {f"{prefix}/{name}": value for name, value in state.items()}


def within(prefix: str, state: State) -> dict[str, torch.Tensor]:
    """The arrays that `under` named, as tensors."""
    names = (name for name in state if name.startswith(prefix + "/"))
    return {name[len(prefix) + 1 :]: torch.as_tensor(state[name]) for name in names}


class StageCache:
    """With no `folder` it keeps nothing. With `midway`, it also takes unfinished stages.

    `data` names the rows that are trained on.
    """

    def __init__(self, folder: Location | None = None, data: str = "", midway: bool = True) -> None:
        self._folder = folder
        self._data = data
        self.spared = 0.0
        """The seconds that the stages which were read, and not run, once took."""
        self._next = time.monotonic() + _LEAST_SECONDS if folder and midway else math.inf

    def _path(self, key: str) -> Location:
        assert self._folder
        digest = hashlib.sha256((self._data + key).encode()).hexdigest()
        return self._folder / f"stage-{digest[:20]}.npz"

    @property
    def keeps(self) -> bool:
        return self._folder is not None

    @property
    def due(self) -> bool:
        """Whether it is time to save an unfinished stage."""
        return time.monotonic() >= self._next

    def load(self, key: str) -> State | None:
        state = read_state(self._path(key)) if self._folder else None
        if state:
            self.spared += state["notes"].get("seconds", 0)
        return state

    def save(self, key: str, state: State, start: float) -> None:
        """`start` is the `time.monotonic` at which the state began to be put together."""
        if self._folder:
            write_state(self._path(key), state)
            if self._next < math.inf:
                self._next = start + max((time.monotonic() - start) / _SAVING_SHARE, _LEAST_SECONDS)
