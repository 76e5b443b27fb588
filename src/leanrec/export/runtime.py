"""Scoring raw rows with an exported file, through ONNX Runtime and without PyTorch."""

import base64
import json
import os
import weakref
import zlib
from typing import Any, NoReturn

import numpy as np
import onnxruntime

from leanrec.errors import ModelFileError, OptionError
from leanrec.export import metadata
from leanrec.features.catalogue import HISTORY, ITEM
from leanrec.features.examples import Ragged
from leanrec.features.schema import Inputs, Schema
from leanrec.host.forking import abandon, after_fork
from leanrec.host.threads import usable_threads
from leanrec.io.sources import Source
from leanrec.kernels.ids.hashing import PADDING
from leanrec.modelfile.migration import schema_of_version_1
from leanrec.objectives import objective_of
from leanrec.runtime.engine import Engine
from leanrec.runtime.scorer import Scorer
from leanrec.sizes import format_size
from leanrec.storage import container

_KEYS = 32_768  # in one run, whose tensors then stay small


_live: weakref.WeakSet[onnxruntime.InferenceSession] = weakref.WeakSet()


def _start(data: bytes) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.intra_op_num_threads = usable_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(data, settings, ["CPUExecutionProvider"])
    _live.add(session)
    return session


def _abandon_sessions() -> None:
    for session in _live:
        abandon(session)


after_fork(_abandon_sessions)


class OnnxEngine(Engine):
    """It does not count unseen IDs."""

    def __init__(self, data: bytes, name: str) -> None:
        if not metadata.intact(data):
            raise ModelFileError(
                f"{name} is damaged: its checksum does not match. Export it again."
            )
        self._data = data
        try:
            self._sessions = {os.getpid(): _start(data)}
        except Exception as error:  # its errors share no other base
            raise ModelFileError(f"ONNX Runtime cannot load {name}: {error}") from None
        with container.checked(name):
            notes = self._session.get_modelmeta().custom_metadata_map
            self.retrieves = metadata.ITEMS in notes
            version = int(notes[metadata.VERSION])
            if version > container.VERSION:
                raise ModelFileError(f"{name} is from a newer leanrec. Upgrade leanrec.")
            described = json.loads(zlib.decompress(base64.b64decode(notes[metadata.SCHEMA])))
            self.schema = Schema(**(schema_of_version_1(described) if version == 1 else described))
            self._objective = objective_of(self.schema)

    @property
    def _session(self) -> onnxruntime.InferenceSession:
        """A session's threads do not survive a fork, so each process has its own."""
        if (process := os.getpid()) not in self._sessions:
            self._sessions[process] = _start(self._data)
        return self._sessions[process]

    def raw(self, inputs: Inputs, unseen: np.ndarray | None) -> np.ndarray:
        for column in self.schema.columns:
            if column.role == "time":
                inputs = inputs | {column.name: metadata.whole_seconds(inputs[column.name])}
        lengths = [np.diff(one.offsets) for one in inputs.values() if isinstance(one, Ragged)]
        rows = len(lengths[0] if lengths else next(iter(inputs.values())))
        step = _KEYS // (len(inputs) + sum(int(one.max()) for one in lengths)) + 1
        parts = []
        for first in range(0, rows, step):
            last = min(first + step, rows)
            feed = {
                name: one.slice(first, last).padded(PADDING)
                if isinstance(one, Ragged)
                else one[first:last]
                for name, one in inputs.items()
            }
            parts.append(self._session.run(None, feed)[0])
        return self._objective.raw_of(np.concatenate(parts).astype(np.float64))


class ExportedModel(Scorer):
    """It has `predict`, `score_batches` and `evaluate`."""

    def __init__(self, data: bytes, name: str = "The model") -> None:
        engine = OnnxEngine(data, name)
        super().__init__(data, engine.schema, engine)
        self._retrieves = engine.retrieves

    def recommend(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """An export's own top-k is for other runtimes."""
        raise OptionError("The model is an export, which only scores. Use the model file.")

    recommend_batches = similar = item_vectors = query_vectors = recommend

    def _needed(self, source: Source) -> list[str]:
        """A retriever's rows need a user or a history, and not both."""
        names = self._schema.names
        if not self._retrieves or all(map(source.has, names)):
            return super()._needed(source)
        return names[ITEM:] if source.has(names[HISTORY]) else names[:HISTORY]

    def __repr__(self) -> str:
        return f"<leanrec ONNX model, {format_size(self.nbytes)}>"
