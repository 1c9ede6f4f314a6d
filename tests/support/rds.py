"""Stands before a real database as RDS's IAM login does: it demands TLS, asks for the token in clear, and checks it.

The database itself must admit the user without a password.
"""

import contextlib
import select
import socket
import socketserver
import struct
import threading

from .iam import is_rds_token
from .pki import server_context

POSTGRES_TLS_REQUEST = struct.pack("!II", 8, 80877103)
MYSQL_TLS_FLAG = 0x800


class RdsFront(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, database, pki):
        super().__init__(("127.0.0.1", 0), Connection)
        self.port, self.database, self.tls = self.server_address[1], database, server_context(pki)
        self.accepted, self.offers_tls = [], True
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def accepts(self, token, user):
        is_right = is_rds_token(token.rstrip(b"\0").decode(), self.port, user.decode())
        self.accepted += [token] * is_right
        return is_right


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        database = self.server.database
        log_in = self.log_in_to_postgres if database.source()["type"] == "postgres" else self.log_in_to_mysql
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", database.server.port)) as backend:
            if client := log_in(backend):
                with client:
                    relay(client, backend)

    def log_in_to_postgres(self, backend):
        if receive(self.request, 8) != POSTGRES_TLS_REQUEST or not self.server.offers_tls:
            return self.request.sendall(b"N")
        self.request.sendall(b"S")
        client = self.server.tls.wrap_socket(self.request, server_side=True)
        length = receive(client, 4)
        startup = receive(client, int.from_bytes(length) - 4)
        fields = startup[4:].split(b"\0")
        user = fields[fields.index(b"user") + 1]

        client.sendall(b"R" + struct.pack("!II", 8, 3))
        token = receive(client, int.from_bytes(receive(client, 5)[1:]) - 4)
        if not self.server.accepts(token, user):
            refusal = b'SFATAL\0C28000\0MPAM authentication failed for user "%s"\0\0' % user
            return client.sendall(b"E" + struct.pack("!I", len(refusal) + 4) + refusal)
        backend.sendall(length + startup)
        return client

    def log_in_to_mysql(self, backend):
        greeting = bytearray(read_packet(backend))
        if not self.server.offers_tls:
            greeting[greeting.index(0, 1) + 15] &= ~(MYSQL_TLS_FLAG >> 8)
        send_packet(self.request, 0, greeting)
        if not int.from_bytes(read_packet(self.request)[:4], "little") & MYSQL_TLS_FLAG:
            return None
        client = self.server.tls.wrap_socket(self.request, server_side=True)
        login = read_packet(client)
        user, rest = login[32:].split(b"\0", 1)

        send_packet(client, 3, b"\xfemysql_clear_password\0")
        if not self.server.accepts(read_packet(client), user):
            return send_packet(client, 5, b"\xff" + struct.pack("<H", 1045) + b"#28000Access denied for user " + user)
        # The database gets the client's own login, without TLS and with an empty password.
        flags = int.from_bytes(login[:4], "little") & ~MYSQL_TLS_FLAG
        send_packet(backend, 1, struct.pack("<I", flags) + login[4:32] + user + b"\0\0" + rest[1 + rest[0] :])
        send_packet(client, 5, read_packet(backend))
        return client


def receive(connection, count):
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("closed")
        data += more
    return data


def read_packet(connection):
    return receive(connection, int.from_bytes(receive(connection, 4)[:3], "little"))


def send_packet(connection, number, body):
    connection.sendall(len(body).to_bytes(3, "little") + bytes([number]) + body)


def relay(client, backend):
    while True:
        for source in [client] if client.pending() else select.select([client, backend], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (backend if source is client else client).sendall(data)
