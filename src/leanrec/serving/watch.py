"""Keeping the latest good model of a path loaded."""

import logging
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from leanrec.errors import LeanRecError
from leanrec.loading import load
from leanrec.serving import meters
from leanrec.stores import Location, StoreError, StorePath

if TYPE_CHECKING:
    from leanrec.model import Model

_SECONDS = 0.25  # between two looks at the file
_STORE_SECONDS = 2.0  # there, each look is a request

_log = logging.getLogger(__name__)


def _warm(path: Location) -> "Model":
    """The model, after every kernel that a request can reach has run once."""
    model = load(path, "cpu")
    for cell in (None, "1"):
        row = {name: cell if role != "time" else None for name, role in model.roles.items()}
        model.predict([row])
        model.predict([row] * 600)
        model.predict([row], sep=",")  # an option takes the general path
    with suppress(LeanRecError):  # a model of labelled rows, or an export
        item = model.recommend(history=[], k=1)[0]["item"]
        model.recommend(history=[item], k=1)
        model.similar(item, 1)
    return model


class Watch:
    """`model` is replaced whole, so a request that has read it keeps one model to its end."""

    def __init__(self, path: Location) -> None:
        self._path = path
        self._stopping = threading.Event()
        self._seen = self._stamp()
        self.model = _warm(path)
        self.loads = 1
        self._thread = threading.Thread(target=self._run, name="leanrec-watch", daemon=True)

    def _stamp(self) -> tuple[object, ...] | None:
        try:
            if isinstance(self._path, StorePath):
                return self._path.stamp()
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _run(self) -> None:
        seconds = _STORE_SECONDS if isinstance(self._path, StorePath) else _SECONDS
        while not self._stopping.wait(seconds):
            if (stamp := self._stamp()) == self._seen:
                continue
            self._seen = stamp
            try:
                self.model = _warm(self._path)
                self.loads += 1
            except Exception as error:  # whatever it is, the old model must go on serving
                meters.RELOADS.labels("failed").inc()
                _log.warning("The old model is still serving. %s", error)
                if isinstance(error.__cause__, StoreError):  # the next look tries again
                    self._seen = None
            else:
                meters.RELOADS.labels("loaded").inc()
                _log.info("Loaded the new %s.", self._path)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
