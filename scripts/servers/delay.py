"""An HTTP proxy on loopback that makes one of our own servers seem far away, and counts the requests to it.

It reads only as much of a request as it needs to find the next one, and passes every byte on unchanged. So S3's
signatures stay valid, and a large body costs little. Replies are not read at all.
"""

import contextlib
import io
import re
import socket
import threading
import time
from collections import Counter
from typing import NamedTuple, Self

from .common import free_port

BUFFER_BYTES = 1 << 18
CONTENT_LENGTH = re.compile(rb"^content-length:\s*(\d+)", re.IGNORECASE | re.MULTILINE)
CHUNKED = re.compile(rb"^transfer-encoding:.*chunked", re.IGNORECASE | re.MULTILINE)
# The first pattern that a request's path matches names its kind.
KINDS = {
    r"^/v1/config": "config",
    r"^/v1/(.*/)?transactions/commit$": "transaction",
    r"^/v1/.*/tables(/|$)": "table",
    r"^/v1/(.*/)?namespaces": "namespace",
    r"(deletes\.parquet|\.puffin)$": "delete file",
    r"\.parquet$": "data file",
    r"(list|/snap-[^/]*)\.avro$": "manifest list",
    r"\.avro$": "manifest",
    r"\.metadata\.json$": "metadata file",
    r"\.removals(\.stats)?$": "pending removals",
    r"^/[^/]+/?$": "bucket",
}


class Request(NamedTuple):
    method: str
    kind: str


class DelayProxy:
    """Holds each request back for `delay` seconds. As a context manager it listens, and in the end leaves nothing."""

    def __init__(self, target_port: int, delay: float) -> None:
        self.target_port = target_port
        self.delay = delay
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None
        self._sockets: set[socket.socket] = set()
        self._requests: Counter[Request] = Counter()

    def requests(self) -> Counter[Request]:
        """A copy of the counts so far. The difference of two copies is what happened between them."""
        with self._lock:
            return self._requests.copy()

    def accept(self) -> None:
        """Listens, always on the same port."""
        with self._lock:
            if not self._listener:
                self._listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
                threading.Thread(target=self._serve, args=[self._listener], daemon=True).start()

    def refuse(self) -> None:
        """Cuts the open connections, and refuses new ones until `accept` is called."""
        with self._lock:
            if self._listener:
                cut(self._listener)
                self._listener.close()
                self._listener = None
            for connection in self._sockets:
                cut(connection)

    def __enter__(self) -> Self:
        self.accept()
        return self

    def __exit__(self, *_: object) -> None:
        self.refuse()

    def _serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                threading.Thread(target=self._relay, args=[listener, client], daemon=True).start()

    def _relay(self, listener: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target_port)) as server:
            for connection in client, server:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                # A connection that was accepted just before `refuse` must not outlive it.
                if listener is not self._listener:
                    return
                self._sockets |= {client, server}
            replies = threading.Thread(target=forward_replies, args=[server, client], daemon=True)
            replies.start()
            try:
                self._forward_requests(client, server)
            except (OSError, EOFError, ValueError):
                # The server may have answered before it read the whole request, and the client is owed that answer.
                cut(server, socket.SHUT_WR)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _forward_requests(self, client: socket.socket, server: socket.socket) -> None:
        """Ends only with an error, which is `EOFError` when the client has closed its side."""
        with io.BufferedReader(socket.SocketIO(client, "rb"), BUFFER_BYTES) as reader:
            while True:
                head = read_headers(reader)
                request = classify(head)
                with self._lock:
                    self._requests[request] += 1
                time.sleep(self.delay)
                server.sendall(head)
                if CHUNKED.search(head):
                    forward_chunks(reader, server)
                elif length := CONTENT_LENGTH.search(head):
                    forward_bytes(reader, server, int(length[1]))


def classify(head: bytes) -> Request:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    path = target.partition("?")[0]
    return Request(method, next((kind for pattern, kind in KINDS.items() if re.search(pattern, path)), "other"))


def read_headers(reader: io.BufferedIOBase) -> bytes:
    """Up to and with the empty line."""
    lines = []
    while line := reader.readline():
        lines.append(line)
        if line == b"\r\n":
            return b"".join(lines)
    raise EOFError


def forward_bytes(reader: io.BufferedIOBase, server: socket.socket, count: int) -> None:
    while count:
        data = reader.read1(min(count, BUFFER_BYTES))
        if not data:
            raise EOFError
        server.sendall(data)
        count -= len(data)


def forward_chunks(reader: io.BufferedIOBase, server: socket.socket) -> None:
    while True:
        line = reader.readline()
        size = int(line.partition(b";")[0], 16)
        server.sendall(line)
        if size == 0:
            server.sendall(read_headers(reader))
            return
        forward_bytes(reader, server, size + len(b"\r\n"))


def forward_replies(server: socket.socket, client: socket.socket) -> None:
    buffer = memoryview(bytearray(BUFFER_BYTES))
    with contextlib.suppress(OSError):
        while count := server.recv_into(buffer):
            client.sendall(buffer[:count])
    cut(client)
    cut(server)


def cut(connection: socket.socket, sides: int = socket.SHUT_RDWR) -> None:
    """Unlike a close, this wakes a thread that waits on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(sides)
