import base64
import hmac
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from .common import Server, installed

API_VERSION = "2020-12-06"


class Azure(Server):
    """Azurite's Blob service, with one account and one container. It checks keys and conditional writes."""

    account_name = "pipeline"
    account_key = base64.b64encode(b"azure-marked-secret").decode()
    container = "lake"
    host = f"{account_name}.dfs.core.windows.net"

    def __init__(self) -> None:
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}/{self.account_name}"
        self.root = f"abfss://{self.container}@{self.host}"

    def initialize(self) -> None:
        """It makes its files itself."""

    def command(self) -> Sequence[str | Path]:
        program = installed("azure") / "node_modules/.bin/azurite-blob"
        accounts = f"AZURITE_ACCOUNTS={self.account_name}:{self.account_key}"
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        quiet = ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        return ["env", accounts, installed("node"), program, *address, "--location", self.folder, *quiet]

    def is_ready(self) -> bool:
        try:
            self.request("PUT", "", restype="container")
        except urllib.error.HTTPError as refusal:
            return refusal.code == 409
        except OSError:
            return False
        return True

    def sas_token(self, expiry: str = "2100-01-01T00:00:00Z") -> str:
        """A shared access signature for everything in the account."""
        rights, services, resources = "rwdlac", "b", "sco"
        signed = "\n".join([self.account_name, rights, services, resources, "", expiry, "", "", API_VERSION, "", ""])
        signature = base64.b64encode(hmac.digest(base64.b64decode(self.account_key), signed.encode(), "sha256"))
        fields = {"sv": API_VERSION, "sp": rights, "ss": services, "srt": resources, "se": expiry}
        return urllib.parse.urlencode(fields | {"sig": signature.decode()})

    def request(self, method: str, path: str, **query: str) -> bytes:
        url = f"{self.endpoint}/{self.container}{path}?{self.sas_token()}&{urllib.parse.urlencode(query)}"
        with urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=30) as reply:
            return bytes(reply.read())

    def names(self, prefix: str) -> list[str]:
        listing = ElementTree.fromstring(self.request("GET", "", restype="container", comp="list", prefix=f"{prefix}/"))
        return sorted(name.text or "" for name in listing.iterfind("Blobs/Blob/Name"))

    def read(self, name: str) -> bytes:
        return self.request("GET", f"/{urllib.parse.quote(name)}")

    def settings(self) -> dict[str, str]:
        """The keys of a pipeline file, after their prefix."""
        return {
            f"adls.connection-string.{self.host}": self.endpoint,
            "adls.auth.shared-key.account.name": self.account_name,
            "adls.auth.shared-key.account.key": self.account_key,
        }
