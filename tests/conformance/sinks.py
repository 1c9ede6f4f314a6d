"""What the drivers of several sinks share."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any
from uuid import UUID

from support.proxy import ReplyLoser
from support.replica import new_replica

from .drivers import Feature, Guarantee, TableSinkDriver
from .model import Block, Row, Table


class ProxiedDriver(TableSinkDriver):
    """With `uses_proxy`, its `block` starts a `proxy` that can lose replies."""

    uses_proxy = False
    proxy: Any

    def use_proxy(self) -> None:
        self.uses_proxy = True

    def losing_replies(self) -> AbstractContextManager[None]:
        losing: AbstractContextManager[None] = self.proxy.losing()
        return losing


class ReplicaDriver(ProxiedDriver):
    """Its `name` is a kind of server."""

    guarantee = Guarantee.EXACTLY_ONCE
    features = (
        Feature.SCHEMA_CHANGES | Feature.WIDENING | Feature.TRUNCATE | Feature.KEYLESS_TABLES | Feature.LOST_REPLY
    )
    crash_points = ("sql-committed",)

    @cached_property
    def replica(self) -> Any:
        replica = new_replica(self.fixture("servers"), self.name, self.namespace)
        self.cleanup.callback(replica.drop)
        return replica

    def block(self) -> Block:
        block: Block = self.replica.block()
        if not self.uses_proxy:
            return block
        self.proxy = self.cleanup.enter_context(ReplyLoser(block["port"], b"COMMIT"))
        return block | {"port": self.proxy.port, "ssl.mode": "disable"}

    def rows(self, table: Table) -> list[Row]:
        rows = self.replica.rows(table.name)
        return [{name: str(value) if isinstance(value, UUID) else value for name, value in row.items()} for row in rows]
