"""The folder of `--checkpoint`: an unfinished run's stages, and then what an update needs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from leanrec.dataset.labelled.split import Split
from leanrec.dataset.vocab import sharding
from leanrec.dataset.vocab.vocabulary import Vocabulary
from leanrec.distributed.group import ProcessGroup
from leanrec.errors import ModelFileError, OptionError
from leanrec.features.schema import Schema
from leanrec.host import paging
from leanrec.modelfile.config import settings
from leanrec.modelfile.migration import schema_of_version_1
from leanrec.options import TrainOptions
from leanrec.stores import Location, StorePath
from leanrec.training.checkpoint.events import EventWarmStart
from leanrec.training.checkpoint.priors import prior_from, prior_state
from leanrec.training.checkpoint.splits import split_from, split_state
from leanrec.training.checkpoint.stages import (
    StageCache,
    State,
    read_state,
    stored_arrays,
    within,
    write_state,
)
from leanrec.training.warm_start import Prior

VERSION = 2
_RUN = "run.npz"
_SPLIT = "split.npz"
_LARGE = ("keys", "counts", "table/vectors", "table/evidence", "table/keys", "model")
_LOCK = ".leanrec-lock"
_FADE = 0.7  # of old counts and curvature, over a horizon, because the world drifts


def _as_bytes(table: pa.Table) -> np.ndarray:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return np.array(memoryview(stream.getvalue()).cast("B"))


@dataclass(frozen=True)
class WarmStart:
    """What a finished run hands to an update."""

    options: TrainOptions
    """They leave nothing open."""
    schema: Schema
    """Without counters, as is the vocabulary."""
    vocabulary: Vocabulary
    counts: list[np.ndarray]
    """Behind each counter."""
    rows: int
    """Those of the last run, to which the options' L2 refers."""
    horizon: int
    """The most rows that any one run has learned."""
    prior: Prior
    side_tables: list[pa.Table]
    """The key and the stored columns of each join."""

    def fade(self, rows: int) -> float:
        """What is left of old counts and curvature after this many new rows, however they come."""
        return _FADE ** min(rows / self.horizon, 1)

    def collected(self, world: ProcessGroup) -> "WarmStart":
        """From each rank's shard to the whole, on rank 0."""
        vocabulary = sharding.collected(self.vocabulary, world)
        return replace(self, vocabulary=vocabulary, prior=self.prior.collected(world))

    def dealt(self, world: ProcessGroup, sharded: bool) -> "WarmStart":
        """From the whole, on rank 0, to what this rank needs. No two ranks have the same counts."""
        if not sharded:
            return replace(self, prior=world.broadcast(self.prior))
        vocabulary = sharding.dealt(self.vocabulary, world)
        return replace(self, vocabulary=vocabulary, prior=self.prior.dealt(world))

    def state(self) -> State:
        """These names are stored, so they stay as they are whatever the code calls things."""
        notes = {
            "options": settings(self.options),
            "schema": self.schema.model_dump(mode="json"),
            "hashed": list(self.vocabulary.hashed),
            "rows": self.rows,
            "horizon": self.horizon,
            "remembered_rows": self.prior.rows,
        }
        return {
            "keys": self.vocabulary.keys,
            "counts": self.vocabulary.counts,
            "starts": self.vocabulary.starts,
            **{f"counter/{at}": counts for at, counts in enumerate(self.counts)},
            **{f"join/{at}": _as_bytes(table) for at, table in enumerate(self.side_tables)},
            **prior_state(self.prior),
            "notes": {"lesson": notes},
        }

    @classmethod
    def from_state(cls, state: State) -> "WarmStart":
        notes = state["notes"]["lesson"]
        if state["notes"]["version"] == 1:  # it knows the rows of its last run only
            notes = notes | dict.fromkeys(("horizon", "remembered_rows"), notes["rows"])
            notes["schema"] = schema_of_version_1(notes["schema"])
        side_tables = within("join", state).values()
        return cls(
            TrainOptions.parse(**notes["options"]),
            Schema(**notes["schema"]),
            Vocabulary(state["keys"], state["counts"], state["starts"], notes["hashed"]),
            [counts.numpy() for counts in within("counter", state).values()],
            notes["rows"],
            notes["horizon"],
            prior_from(state, notes["remembered_rows"]),
            [pa.ipc.open_stream(data.numpy().tobytes()).read_all() for data in side_tables],
        )


class Checkpoint:
    """Only rank 0 touches the folder. With no folder, nothing is kept.

    A store has no locks. There, a run writes only if no other has written since it began.
    """

    def __init__(self, folder: Location | None, world: ProcessGroup) -> None:
        self._world = world
        self._name = folder
        self._folder = folder if world.rank == 0 else None
        self._seen = self._stamp()
        state = (self._folder and read_state(self._folder / _RUN)) or {}
        small = world.broadcast({n: one[:0] if n in _LARGE else one for n, one in state.items()})
        self._state: State = small if world.rank else state
        self._notes: dict[str, Any] = self._state.get("notes", {})
        if self._notes.get("version", VERSION) > VERSION:
            raise ModelFileError(
                f"The checkpoint {folder} is from a newer leanrec. Upgrade leanrec."
            )

    @property
    def has_plain_numbers(self) -> bool:
        """Whether its stages' buckets took no account of the label, as in version 1."""
        return self._notes.get("version") == 1

    def _refuse(self, cause: str) -> OptionError:
        return OptionError(
            f"The checkpoint {self._name} is of a run with {cause}. Run that command again, give "
            "--checkpoint another folder, or to learn from new rows use `leanrec update`."
        )

    def _stamp(self) -> object:
        if not isinstance(self._folder, StorePath):
            return None
        run = self._folder / _RUN
        return run.stamp() if run.exists() else None

    def _write(self, state: State) -> None:
        assert self._folder
        if self._stamp() != self._seen:
            raise OptionError(
                f"Another run has written the checkpoint {self._name} since this one began. "
                "Run this one again."
            )
        write_state(self._folder / _RUN, state)
        self._seen = self._stamp()

    def check_options(self, options: TrainOptions) -> None:
        """Refuse options other than those that it began with."""
        given = {name: value for name, value in settings(options).items() if name != "threads"}
        before = self._notes.setdefault("given", given)
        if changed := [name for name in given | before if given.get(name) != before.get(name)]:
            raise self._refuse(f"other options (--{changed[0].replace('_', '-')})")

    def begin(self, data: str) -> None:
        """Refuse rows other than those that it began with."""
        if self._notes.get("version") == 1 and "user" in self._notes["given"]:
            # Its last checksum but one is of a catalogue, in a form that is no longer written.
            then, now = (json.loads(text) for text in (self._notes["data"], data))
            if then[:-2] + then[-1:] == now[:-2] + now[-1:]:
                self._notes["data"] = data
        if self._notes.setdefault("data", data) != data:
            raise self._refuse("other rows, or another number of ranks")
        if self._folder and not self._state:
            self._write({"notes": self._notes | {"version": VERSION}})

    def split(self) -> Split | None:
        """That of the last run that began, if it had another number of ranks."""
        state = self._folder and read_state(self._folder / _SPLIT)
        differs = state and state["notes"]["ranks"] != self._world.size
        return self._world.broadcast(split_from(state) if state and differs else None)

    def keep(self, split: Split | None) -> None:
        """Store the split of the run that begins."""
        if self._folder and split:
            write_state(self._folder / _SPLIT, split_state(split))

    def stage_cache(self, data: str) -> StageCache:
        """For training on the rows that `data` names, from where the checkpoint stands."""
        return StageCache(self._folder, f"{self._notes.get('data')} {data}")

    def result(self, data: str) -> tuple[paging.Data, TrainOptions] | None:
        """The model and its options, if a run on these rows has finished."""
        if "model" not in self._state or self._notes["data"] != data:
            return None
        model = self._world.broadcast(self._state["model"]).data
        return paging.joined_data([model]), TrainOptions.parse(**self._notes["chosen"])

    def warm_start(self) -> WarmStart | EventWarmStart:
        """Raises OptionError if there is nothing to update. Only rank 0's `WarmStart` has rows."""
        if "events" in self._notes:
            with ExitStack() as stack:
                arrays: Mapping[str, Any] = {}
                if self._folder:
                    arrays = stack.enter_context(stored_arrays(self._folder / _RUN))
                return EventWarmStart.from_state(
                    self._world.broadcast(self._state),
                    lambda name: self._world.broadcast(arrays.get(name, np.empty(0))),
                )
        if "lesson" not in self._notes:
            why = "its run has not finished. Run the same `leanrec train` again"
            why = self._notes.get("why_not", why)
            why = why if self._state else "it is not a folder that `train --checkpoint` wrote"
            raise OptionError(f"{self._name} cannot be updated: {why}.")
        return WarmStart.from_state(self._state)

    def finish(
        self,
        data: str,
        model: paging.Data,
        options: TrainOptions,
        warm_start: WarmStart | EventWarmStart | str,
    ) -> None:
        """Replace the stages by the result. Text for a `warm_start` says why there is none."""
        if not self._folder:
            return
        state: State = (
            {"notes": {"why_not": warm_start}}
            if isinstance(warm_start, str)
            else warm_start.state()
        )
        state["notes"] |= {"version": VERSION, "given": self._notes["given"], "data": data}
        state["notes"] |= {"chosen": settings(options)}
        self._write(state | {"model": np.frombuffer(model, np.uint8)})
        others = (f".{name}.*.tmp" for name in (_RUN, _SPLIT))
        for pattern in (f"stage-{'[0-9a-f]' * 20}.npz", ".stage-*.npz.*.tmp", *others):
            for path in self._folder.glob(pattern):
                path.unlink()


@contextmanager
def opened(
    folder: Location | None, world: ProcessGroup, create: bool = True
) -> Iterator[Checkpoint]:
    """The checkpoint in `folder`, which no other run can open meanwhile."""
    if folder is None or world.rank or not (create or (folder / _RUN).exists()):
        yield Checkpoint(folder, world)
        return
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"--checkpoint names a folder, and {folder} is a file.")
    if isinstance(folder, StorePath):
        (folder / _RUN).check_writable()
        yield Checkpoint(folder, world)
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise OptionError(f"Another run is using the checkpoint {folder}. Wait for it.") from None
    with held:
        yield Checkpoint(folder, world)
