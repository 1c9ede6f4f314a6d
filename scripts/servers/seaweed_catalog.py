from .common import free_port
from .s3 import S3


class SeaweedCatalog(S3):
    """SeaweedFS with its own REST catalog, and one table bucket. The catalog checks no login."""

    table_bucket = "tables"

    def __init__(self) -> None:
        super().__init__()
        self.catalog_port = self.ports["s3.port.iceberg"] = free_port()
        self.uri = f"http://127.0.0.1:{self.catalog_port}"

    def start(self) -> None:
        # Only the heavy tests install this.
        import boto3

        super().start()
        keys = {"aws_access_key_id": self.access_key, "aws_secret_access_key": self.secret_key}
        client = boto3.client("s3tables", endpoint_url=self.endpoint, region_name=self.region, **keys)
        client.create_table_bucket(name=self.table_bucket)
