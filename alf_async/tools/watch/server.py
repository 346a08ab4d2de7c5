"""Serves the page. Every path begins with the token, so another site can neither read nor press anything."""

import asyncio
import contextlib
import importlib.util
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from alf_async.core.errors import AlfError, ConfError
from alf_async.runs.live import LIVE_FILE, modified, watching
from alf_async.runs.requests import WORDS
from alf_async.tools.control import ask, require_a_run
from alf_async.tools.watch.episode import Episode
from alf_async.tools.watch.history import History
from alf_async.tools.watch.now import Present

_LOOK_SECONDS, _STALE_SECONDS = 0.015, 0.4
_ANSWER_SECONDS = 120
_MOTION_SECONDS = 3  # A resume or a rollback that takes longer to arrive may no longer be wanted.
_NICE = 10
_HEADERS = [
    # Plotly sets styles in place.
    (
        "content-security-policy",
        "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    ),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
]


class Page:
    """All viewers share one look at the present, and each gets the next only when it asks."""

    def __init__(self, root_dir: Path) -> None:
        self._root_dir, self._present, self._history = root_dir, Present(root_dir), History(root_dir)
        self._history_lock = threading.Lock()
        self._presses: deque[dict[str, Any]] = deque(maxlen=6)
        self._version, self._body, self._looked_at, self._seen = 0, b"", 0.0, 0.0

    async def now(self, request: Request) -> Response:
        known = _number(request, "after", 0)
        while self._look() == known:
            await asyncio.sleep(_LOOK_SECONDS)
        return Response(self._body, media_type="application/json")

    def _look(self) -> int:
        written = modified(self._root_dir / LIVE_FILE)
        if written != self._seen or time.monotonic() > self._looked_at + _STALE_SECONDS:
            self._seen, self._looked_at, self._version = written, time.monotonic(), self._version + 1
            self._body = json.dumps(
                self._present.look()
                | {"version": self._version, "seen": self._looked_at, "presses": [*self._presses]}
            ).encode()
        return self._version

    async def press(self, request: Request) -> Response:
        """It returns at once, since a browser has few connections, and a stop must find one."""
        if (
            request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
            or request.headers.get("content-type") != "application/json"
        ):
            raise HTTPException(403, "Only the page itself may press its buttons.")
        try:
            given = await request.json()
            word, to = given["word"], str(given["to"]) if given["word"] == "rollback" else None
            end = {key: kind(given[key]) for key, kind in [("source", int), ("time", float)] if key in given}
            is_late = not time.monotonic() - float(given.get("seen", 0)) < _MOTION_SECONDS
            WORDS.index(word)
        except (ValueError, LookupError, TypeError):
            raise HTTPException(400, f"Give a word, one of: {', '.join(WORDS)}.") from None
        self._presses.append(
            press := {"word": word, "clock": time.strftime("%H:%M:%S"), "is_done": None, "text": ""}
        )
        if is_late and word in ("resume", "rollback"):
            press.update(text="The page was out of touch. If you still want it, press again.", is_done=False)
        else:
            threading.Thread(target=self._ask, args=(press, to, {"source": 0, **end}), daemon=True).start()
        return Response(status_code=202)

    def _ask(self, press: dict[str, Any], to: str | None, end: dict[str, Any]) -> None:
        try:
            seconds = _MOTION_SECONDS if press["word"] == "resume" else _ANSWER_SECONDS
            press.update(text=ask(self._root_dir, press["word"], seconds, to, end), is_done=True)
        except (AlfError, OSError) as error:
            press.update(text=str(error), is_done=False)
        self._looked_at = 0

    @contextlib.contextmanager
    def _stored(self) -> Iterator[History]:
        try:
            with self._history_lock:
                self._history.refresh()
                yield self._history
        except (AlfError, OSError) as error:
            raise HTTPException(409, str(error)) from None

    def _episode(self, request: Request) -> Episode:
        with self._stored() as history:
            if (number := request.path_params["number"]) >= len(history.table):
                raise HTTPException(404, f"There is no episode {number}.")
            return Episode(history, number)

    def overview(self, request: Request) -> Response:
        with self._stored() as history:
            return JSONResponse(
                history.overview(
                    request.query_params.get("kind", ""), _number(request, "before", sys.maxsize)
                )
            )

    def episode(self, request: Request) -> Response:
        place = _number(request, "place", 0) if "place" in request.query_params else None
        return JSONResponse(self._episode(request).around(place, request.query_params.get("kind", "")))

    def frame(self, request: Request) -> Response:
        try:
            picture = self._episode(request).frame(
                _number(request, "place", 0), _number(request, "camera", 0)
            )
        except IndexError:
            raise HTTPException(404, "There is no such frame.") from None
        return Response(picture, media_type="image/jpeg")

    def table(self, request: Request) -> Response:
        lines = self._episode(request).as_csv(
            _number(request, "start", 0), _number(request, "stop", sys.maxsize)
        )
        name = f"attachment; filename=episode_{request.path_params['number']}.csv"
        return StreamingResponse(lines, media_type="text/csv", headers={"content-disposition": name})


def _number(request: Request, name: str, default: int) -> int:
    if not (text := request.query_params.get(name, str(default))).isdecimal():
        raise HTTPException(400, f"{name} must be a whole number.")
    return int(text)


def application(root_dir: Path, token: str) -> Callable[..., Any]:
    page, spec = Page(root_dir), importlib.util.find_spec("plotly")
    assert spec and spec.origin
    plotly = Path(spec.origin).parent / "package_data/plotly.min.js"

    def library(request: Request) -> Response:
        return FileResponse(plotly, headers={"cache-control": "private, max-age=86400"})

    routes = [
        Route("/now", page.now),
        Route("/press", page.press, methods=["POST"]),
        Route("/overview", page.overview),
        Route("/episode/{number:int}", page.episode),
        Route("/episode/{number:int}/frame", page.frame),
        Route("/episode/{number:int}/csv", page.table),
        Route("/plotly.js", library),
        Mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True)),
    ]
    inner = Starlette(routes=[Mount(f"/{token}", routes=routes)])

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    *((key.encode(), value.encode()) for key, value in _HEADERS),
                ]
            await send(message)

        is_let_in = secrets.compare_digest(scope["path"][1:].partition("/")[0].encode(), token.encode())
        refusal = PlainTextResponse("Use the whole link that alf_async.watch has printed.", 403)
        await (inner if is_let_in else refusal)(scope, receive, send_with_headers)

    return guarded


def serve(root_dir: Path, host: str, port: int) -> None:
    require_a_run(root_dir)
    if (root_dir / "sweep.json").exists():
        raise ConfError(f"{root_dir} holds a sweep. Name the folder of one of its runs.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host, or --port 0."
        ) from None
    # It takes little from the learner, and its waking interrupts nobody.
    os.nice(_NICE)
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    token, port = secrets.token_urlsafe(16), listener.getsockname()[1]
    name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    settings: Any = {"log_level": "warning", "lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 1}
    with watching(root_dir):
        print(
            f"Watching {root_dir}. Whoever has this link can control the plant:\nhttp://{name}:{port}/{token}/",
            flush=True,
        )
        uvicorn.Server(uvicorn.Config(application(root_dir, token), **settings)).run([listener])
