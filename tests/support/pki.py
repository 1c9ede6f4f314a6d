"""Certificates for the tests of TLS."""

import subprocess


def make_pki(folder):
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
