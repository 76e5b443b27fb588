"""The routes."""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
import pydantic_core
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, PlainSerializer, ValidationError
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from leanrec.errors import LeanRecError
from leanrec.options import Output
from leanrec.serving import messages, meters
from leanrec.serving.watch import Watch
from leanrec.stores import Location, StorePath

if TYPE_CHECKING:
    from leanrec.model import Model

Message = TypeVar("Message", bound=BaseModel)
_INLINE_BYTES = 100_000  # a shorter request is scored sooner than it is handed to a thread


def _with_credentials(path: Location) -> str:
    return path.uri.whole() if isinstance(path, StorePath) else str(path)


class Settings(BaseModel):
    """What every worker needs to know."""

    model: Annotated[Output, PlainSerializer(_with_credentials)]
    token: str | None = None
    max_rows: int = 10_000
    max_body: int = 10_000_000


def _json(content: Any) -> Response:
    return Response(pydantic_core.to_json(content), media_type="application/json")


def _parse(kind: type[Message], body: bytes) -> Message:
    """Pydantic's parser keeps an integer of any length exact."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"])) or "body"
        raise HTTPException(422, f"{place}: {fault['msg']}") from None


def _rows(body: bytes) -> list[dict[str, Any]]:
    """Validation copies every row, so it is left to say what is wrong."""
    with suppress(ValueError, TypeError, KeyError):
        rows = pydantic_core.from_json(body, cache_strings="keys")["rows"]
        if type(rows) is list and set(map(type, rows)) == {dict}:
            return rows
    return _parse(messages.PredictRequest, body).rows


class _Service:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.watch = Watch(settings.model)
        self._bearer = settings.token and f"bearer {settings.token}".encode()

    def authorise(self, request: Request) -> None:
        if self._bearer:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            given = f"{scheme.lower()} {token}".encode("latin-1")
            if not secrets.compare_digest(given, self._bearer):
                detail = "Authorization: send the header `Bearer TOKEN`."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> bytes:
        most = self._settings.max_body
        parts = []
        size = 0
        too_long = HTTPException(413, f"body: it is over the limit of {most:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_long
        try:
            async for part in request.stream():
                parts.append(part)
                size += len(part)
                if size > most:
                    raise too_long
        except ClientDisconnect:
            raise HTTPException(400, "body: it was cut short.") from None
        return b"".join(parts)

    def route(
        self, name: str, answer: Callable[["Model", bytes], Any], inline: int
    ) -> Callable[[Request], Awaitable[Response]]:
        """An endpoint that checks, answers and counts a request."""
        latency = meters.LATENCY.labels(name)
        answered = meters.REQUESTS.labels(name, "200")

        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self.authorise(request)
                body = await self._body(request)
                model = self.watch.model
                try:
                    if len(body) < inline:
                        content = answer(model, body)
                    else:
                        content = await run_in_threadpool(answer, model, body)
                except LeanRecError as error:
                    raise HTTPException(422, str(error)) from None
            except HTTPException as refusal:
                meters.REQUESTS.labels(name, str(refusal.status_code)).inc()
                raise
            answered.inc()
            latency.observe(time.perf_counter() - start)
            return _json(content)

        return endpoint

    def predict(self, model: "Model", body: bytes) -> Any:
        rows = _rows(body)
        most = self._settings.max_rows
        if len(rows) > most:
            raise HTTPException(413, f"rows: there are {len(rows):,}, and the limit is {most:,}.")
        unseen = np.zeros((2, len(model.fields)), np.int64)
        scores = model.predict(rows, unseen=unseen)
        meters.ROWS.inc(len(rows))
        meters.count_ids(model.fields, unseen, model.pruned)
        if scores.ndim == 1:
            return {"scores": scores.tolist()}
        outputs = model.outputs
        columns = model.columns_of(scores).items()
        classes = {name: values.tolist() for name, values in columns if name not in outputs}
        return {"scores": scores.tolist(), "outputs": outputs, **classes}

    def recommend(self, model: "Model", body: bytes) -> Any:
        asked = _parse(messages.RecommendRequest, body)
        anonymous = asked.user is None
        best = model.recommend(
            None if anonymous else [asked.user],
            asked.k,
            history=(asked.history or []) if anonymous else asked.history,
            candidates=asked.candidates,
            exclude=set(asked.exclude) if asked.exclude else None,  # a list could name files
            where=asked.where,
        )
        items = [{"item": row["item"], "rank": row["rank"], "score": row["score"]} for row in best]
        return {"items": items}

    def similar(self, model: "Model", body: bytes) -> Any:
        asked = _parse(messages.SimilarRequest, body)
        best = model.similar(asked.item, asked.k, candidates=asked.candidates, where=asked.where)
        return {"items": best}


def create_app(settings: Settings) -> FastAPI:
    """The application, with its model loaded and warm."""
    service = _Service(settings)

    @asynccontextmanager
    async def watching(_: FastAPI) -> AsyncIterator[None]:
        service.watch.start()
        yield
        service.watch.stop()

    app = FastAPI(title="leanrec", version=version("leanrec"), lifespan=watching, redoc_url=None)
    for name, answer, inline, asked, given in (
        ("predict", service.predict, _INLINE_BYTES, messages.PredictRequest, messages.Scores),
        ("recommend", service.recommend, 0, messages.RecommendRequest, messages.Recommendations),
        ("similar", service.similar, 0, messages.SimilarRequest, messages.Recommendations),
    ):
        # The endpoint reads the body itself, to stop at the limit and to parse it only once.
        content = {"application/json": {"schema": asked.model_json_schema()}}
        endpoint = service.route(name, answer, inline)
        # So the plain route answers, and FastAPI's, which takes longer, only describes it.
        app.router.routes.insert(0, Route(f"/{name}", endpoint, methods=["POST"]))
        app.post(
            f"/{name}",
            name=name,
            response_model=given,
            responses={status: {"model": messages.Refusal} for status in (400, 401, 413, 422)},
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(endpoint)

    @app.get("/health")
    async def health() -> messages.Health:
        """It answers only once the model is warm, and needs no token."""
        watch = service.watch
        return messages.Health(status="ok", model_bytes=watch.model.nbytes, loads=watch.loads)

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """Requests, latency, reloads and each column's unseen IDs, for Prometheus."""
        service.authorise(request)
        return Response(meters.exposition(), media_type=CONTENT_TYPE_LATEST)

    return app
