"""Progress on stderr: a live bar on a terminal, and an occasional line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 10
_log = logging.getLogger(__name__)


@contextmanager
def notes(shown: bool) -> Iterator[None]:
    """Within the block, show leanrec's notes and progress on stderr."""
    logger = logging.getLogger("leanrec")
    if not shown or logger.handlers:
        yield
        return
    handler = logging.StreamHandler()
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def progress(
    title: str, total: int | None = None, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of rows done. Silent unless notes are logged."""
    if not _log.isEnabledFor(logging.INFO):
        yield lambda rows: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn(title, markup=False), BarColumn(), "{task.completed:,.0f} " + unit
        console = Console(stderr=True)
        with Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(title, total=total)
            yield lambda rows: bar.advance(task, rows)
    else:
        done = 0
        spoke = time.monotonic()

        def advance(rows: int) -> None:
            nonlocal done, spoke
            done += rows
            if time.monotonic() - spoke > _QUIET_SECONDS:
                count = f"{done:,} of {total:,}" if total else f"{done:,}"
                _log.info("%s: %s %s", title, count, unit)
                spoke = time.monotonic()

        yield advance
