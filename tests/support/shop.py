"""The database that the examples under `pipelines/` read."""

from servers import ROOT


def create_shop(server, folder=ROOT):
    """Returns a connection to it. `folder` holds `pipelines/`."""
    with server.connect() as admin:
        admin.execute("CREATE DATABASE shop")
    shop = server.connect("shop")
    shop.execute((folder / "pipelines/shop.sql").read_bytes())
    return shop
