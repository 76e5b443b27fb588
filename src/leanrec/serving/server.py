"""Starting uvicorn."""

import ipaddress
import logging
import os
import tempfile
from contextlib import ExitStack, suppress

import uvicorn
from fastapi import FastAPI

from leanrec.errors import OptionError
from leanrec.loading import load
from leanrec.serving import meters
from leanrec.serving.app import Settings, create_app

_SETTINGS = "LEANREC_SERVING"
_SHARED_MEMORY = "/dev/shm"  # a read-only container can still write there

_log = logging.getLogger(__name__)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _create(settings: Settings) -> FastAPI:
    logger = logging.getLogger("leanrec.serving")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    return create_app(settings)


def worker() -> FastAPI:
    """The application of one of several workers, which are given their settings by the parent."""
    return _create(Settings.model_validate_json(os.environ[_SETTINGS]))


def _share_metrics(stack: ExitStack) -> None:
    """Give the workers a folder in which their metrics add up, until `stack` closes."""
    for parent in (None, _SHARED_MEMORY):
        with suppress(OSError):
            folder = tempfile.TemporaryDirectory(prefix="leanrec-", dir=parent)
            os.environ[meters.FOLDER] = stack.enter_context(folder)
            return
    _log.warning(
        "No temporary folder can be written, so /metrics counts only the worker that answers it. "
        "To count them all, set TMPDIR to a writable folder."
    )


def run_server(settings: Settings, host: str, port: int, workers: int, open_to_all: bool) -> None:
    """Serve until interrupted."""
    if not (settings.token or open_to_all or _is_loopback(host)):
        raise OptionError(
            f"Other machines can reach {host or 'every address'}. Set LEANREC_TOKEN or give "
            "--token, so that requests need a bearer token, or give --no-token to go without."
        )
    with ExitStack() as stack:
        app: FastAPI | str = f"{__name__}:worker"
        if workers == 1:
            app = _create(settings)
        else:
            load(settings.model, "cpu")  # a bad file is one error, not one for each worker
            os.environ[_SETTINGS] = settings.model_dump_json()
            _share_metrics(stack)
        try:
            uvicorn.run(
                app,
                host=host,
                port=port,
                workers=workers,
                factory=workers > 1,
                access_log=False,
                timeout_worker_healthcheck=300,  # a first start compiles the kernels
            )
        except SystemExit as stop:
            if stop.code:
                raise OptionError(f"Cannot serve on {host}:{port}. Try another --port.") from None
