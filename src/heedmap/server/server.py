"""Runs uvicorn on the loopback interface in a background thread, until close, exit or a signal."""

import atexit
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.routing import Route

from heedmap.server.application import SECURITY_HEADERS, create_app
from heedmap.utils.errors import HeedmapError

_HOST = "127.0.0.1"
_DEFAULT_PORTS = range(7860, 7960)
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_open_servers: set["Server"] = set()


class Server:
    """A running server, as `heedmap.app` returns it. Stop it with `close()`.

    Args:
        routes: The routes to serve.
        port: The TCP port on 127.0.0.1, or None for the first free port from 7860 to 7959.
        on_close: Called without arguments by `close()`, and if no port can be bound.

    Attributes:
        local_url: The URL to open in a browser.

    Raises:
        HeedmapError: If no port can be bound.
    """

    def __init__(self, routes: list[Route], port: int | None, on_close: Callable) -> None:
        self._on_close = on_close
        self._closed = threading.Event()
        for candidate_port in [port] if port else _DEFAULT_PORTS:
            with suppress(OSError):
                listener = socket.create_server((_HOST, candidate_port))
                break
        else:
            on_close()
            raise HeedmapError(f"cannot bind port {candidate_port}. Choose another --port.")
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.local_url = f"http://{_HOST}:{candidate_port}/"
        app = create_app(routes)
        headers = list(SECURITY_HEADERS.items())
        # The access log is disabled because URLs contain case IDs.
        config = uvicorn.Config(
            app, headers=headers, ws="none", lifespan="off", log_config=None, access_log=False
        )
        self._uvicorn = _AbortingServer(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()
        atexit.register(self.close)
        _open_servers.add(self)
        _replace_signal_handlers(signal.SIG_DFL, _handle_signal)

    def block_thread(self) -> None:
        """Block until Ctrl-C or `close()`, and then close the server."""
        with suppress(KeyboardInterrupt):
            while not self._closed.wait(0.5):
                pass
        self.close()

    def close(self) -> None:
        """Release the port, abort open connections and delete uploads. Idempotent."""
        self._uvicorn.should_exit = True
        self._on_close()
        self._thread.join(timeout=5)
        self._closed.set()
        atexit.unregister(self.close)
        _open_servers.discard(self)
        if not _open_servers:
            _replace_signal_handlers(_handle_signal, signal.SIG_DFL)


class _AbortingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort connections first: a graceful shutdown would wait for stalled uploads."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _handle_signal(signal_number: int, _frame: object) -> None:
    for server in list(_open_servers):
        server.close()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def _replace_signal_handlers(old_handler: object, new_handler: Callable | signal.Handlers) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for signal_number in _SIGNALS:
        if signal.getsignal(signal_number) == old_handler:
            signal.signal(signal_number, new_handler)
