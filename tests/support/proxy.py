"""A TCP proxy on loopback, in front of one of the tests' own servers, that can cut or hold up its connections."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, target_port=None):
        self.target_port = target_port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.sockets = []
        self.muted = set()
        self.flowing = threading.Event()
        self.flowing.set()
        self.bytes_per_second = float("inf")
        self.bytes_sent = 0
        # Called with each chunk that a client sends. If it returns True, that client hears nothing more.
        self.mutes = lambda request: False
        # The same, but its request goes on, and nothing else does until `flowing` is set.
        self.stalls = lambda request: False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.target_port))
                except OSError:
                    client.close()
                    continue
                self.sockets.extend([client, server])
                for arguments in (client, server, True), (server, client, False):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.forward, args=arguments, daemon=True).start()

    def forward(self, source, target, is_request):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                if is_request and self.mutes(chunk):
                    self.muted.add(source)
                self.flowing.wait()
                if target not in self.muted:
                    if is_request and self.stalls(chunk):
                        self.flowing.clear()
                    self.send(chunk, source, target)
                    self.bytes_sent += len(chunk)
                    time.sleep(len(chunk) / self.bytes_per_second)
        with contextlib.suppress(OSError):
            if target not in self.muted:
                target.shutdown(socket.SHUT_RDWR)

    def send(self, chunk, source, target):
        try:
            target.sendall(chunk)
        except OSError:
            # Only a close resets the connection, as a real proxy would. Without it, the sender stays blocked for ever.
            if source not in self.muted:
                source.close()
            raise

    def forget(self):
        """Cuts every connection, and frees its sockets."""
        old, self.sockets = self.sockets, []
        self.cut(old)

    def mute_all(self):
        """The open connections stay open, and carry nothing more."""
        self.muted.update(self.sockets)

    def cut_one_side(self, is_client):
        """The other side is not told."""
        self.mute_all()
        self.cut(self.sockets[0 if is_client else 1 :: 2])

    def cut(self, sockets=None):
        for open_socket in list(self.sockets) if sockets is None else sockets:
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self.cut()
        self.listener.shutdown(socket.SHUT_RDWR)
        for open_socket in [self.listener, *self.sockets]:
            open_socket.close()


class ReplyLoser(Proxy):
    """While it is `losing`, the first request with these bytes reaches the server, and then nothing gets through."""

    def __init__(self, target_port, words):
        self.words, self.is_losing, self.is_down, self.doomed = words, False, False, set()
        super().__init__(target_port)

    def send(self, chunk, source, target):
        if source in self.doomed:
            self.is_down = True
        if self.is_down:
            self.cut([source, target])
            raise ConnectionResetError
        if self.is_losing and self.words in chunk:
            self.doomed.add(target)
        super().send(chunk, source, target)

    @contextlib.contextmanager
    def losing(self):
        self.is_losing = True
        yield
        self.is_losing, self.is_down, self.doomed = False, False, set()
