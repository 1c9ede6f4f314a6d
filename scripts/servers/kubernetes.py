import subprocess
from collections.abc import Sequence
from pathlib import Path

from .common import Server, free_port, installed

TOKEN = "token-of-the-tests"


class Etcd(Server):
    def initialize(self) -> None:
        self.url = f"http://127.0.0.1:{self.port}"

    def command(self) -> Sequence[str | Path]:
        peer = f"http://127.0.0.1:{free_port()}"
        urls = [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        urls += [f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")]
        return [installed("kubernetes") / "etcd", "--data-dir=data", *urls, f"--initial-cluster=default={peer}"]

    def is_ready(self) -> bool:
        return "ready to serve client requests" in (self.folder / "log").read_text()


class KubeApi(Server):
    """Kubernetes' API server alone. It checks and stores objects, and nothing runs them."""

    def __init__(self, etcd: Etcd) -> None:
        super().__init__()
        self.etcd = etcd

    def initialize(self) -> None:
        (self.folder / "tokens").write_text(f"{TOKEN},tests,1,system:masters\n")
        self.run(["openssl", "genrsa", "-out", "key", "2048"])

    def command(self) -> Sequence[str | Path]:
        options = {"etcd-servers": self.etcd.url, "secure-port": self.port, "cert-dir": "certificates"}
        options |= {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"}
        options |= {"token-auth-file": "tokens", "service-account-issuer": "https://127.0.0.1"}
        options |= {"service-account-key-file": "key", "service-account-signing-key-file": "key"}
        options |= {"service-cluster-ip-range": "10.0.0.0/24"}
        return [installed("kubernetes") / "kube-apiserver", *(f"--{name}={value}" for name, value in options.items())]

    def kubectl(self, *arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
        login = [f"--server=https://127.0.0.1:{self.port}", f"--token={TOKEN}", "--insecure-skip-tls-verify"]
        own = ["--kubeconfig=/dev/null", f"--cache-dir={self.folder}/cache"]
        command = [str(installed("kubernetes") / "kubectl"), *login, *own, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    def is_ready(self) -> bool:
        return self.kubectl("get", "namespace", "default").returncode == 0
