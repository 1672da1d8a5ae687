"""The ASGI application factory, and the middleware that applies to every route."""

import asyncio
import re
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_READ_TIMEOUT_SECONDS = 120
# Other hosts indicate DNS rebinding. Any port is valid, because SSH can forward from another one.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
SECURITY_HEADERS = {
    "Cache-Control": "no-store",  # Keeps scans out of the browser's disk cache.
    "Content-Security-Policy": "frame-ancestors 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(routes: list[Route]) -> ASGIApp:
    return partial(_drain_request_body, partial(_enforce_same_origin, Starlette(routes=routes)))


async def _enforce_same_origin(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Reject other hosts and origins, except top-level navigation such as a notebook's link."""
    headers = Headers(scope=scope)
    is_navigation = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
    host = headers.get("host", "")
    if not (
        _LOOPBACK_HOST.fullmatch(host)
        and headers.get("origin") in (None, f"http://{host}")
        and (headers.get("sec-fetch-site") in (None, "none", "same-origin") or is_navigation)
    ):
        app = PlainTextResponse("Expected a same-origin request to 127.0.0.1 or localhost.", 403)
    await app(scope, receive, send)


async def _drain_request_body(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Send the response, then discard unread input: closing on it would reset the connection."""
    has_more_body = True

    async def receive_with_timeout() -> Message:
        nonlocal has_more_body
        try:
            message = await asyncio.wait_for(receive(), _READ_TIMEOUT_SECONDS)
        except TimeoutError:
            message = {"type": "http.disconnect"}
        has_more_body = message.get("more_body", False)
        return message

    await app(scope, receive_with_timeout, lambda message: send({**message, "more_body": True}))
    while has_more_body:
        await receive_with_timeout()
    await send({"type": "http.response.body"})
