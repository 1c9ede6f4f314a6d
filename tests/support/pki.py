"""A private authority, and the certificates that loopback servers show."""

import contextlib
import ssl
import subprocess


def make_certificates(folder):
    """`ca` has signed `server`, for 127.0.0.1 alone, and `client`. `stranger` has signed only itself."""
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:false"]
    for name, more in {
        "ca": [],
        "stranger": [],
        "client": signed,
        "server": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"],
    }.items():
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}", "-keyout", f"{name}.key"]
        subprocess.run(["openssl", *request, "-out", f"{name}.crt", *more], cwd=folder, check=True, capture_output=True)
    (folder / "server.pem").write_text((folder / "server.key").read_text() + (folder / "server.crt").read_text())
    return folder


def server_context(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "server.pem")
    return context


def serve_over_tls(server, pki):
    """Makes an HTTP server take its further connections over TLS, and returns its new address."""
    accept, context = server.get_request, server_context(pki)

    def get_request():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    def shutdown_request(connection):
        """A reply with no length ends with its connection, and OpenSSL takes it only if TLS has been closed first."""
        with connection, contextlib.suppress(OSError):
            connection.unwrap()

    server.get_request, server.shutdown_request = get_request, shutdown_request
    return f"https://127.0.0.1:{server.server_port}"
