"""The indexes that the search sink writes, read with OpenSearch's own client."""

import json
from decimal import Decimal

from opensearchpy import JSONSerializer, OpenSearch, OpenSearchException, helpers

from servers import Search

from .pipeline import in_order


class ExactSerializer(JSONSerializer):
    def loads(self, s):
        return json.loads(s, parse_float=Decimal)


class Indexes:
    """`namespace` is the first part of the ids of the test's tables."""

    def __init__(self, server, namespace):
        self.server, self.namespace = server, namespace
        self.client = OpenSearch(server.url, serializer=ExactSerializer())

    def block(self, port=None):
        return {"type": "elasticsearch", "hosts": f"http://127.0.0.1:{port or self.server.port}"}

    def name(self, table):
        return f"{self.namespace}.{table}"

    def exists(self, table):
        return self.client.indices.exists(index=self.name(table))

    def documents(self, table):
        """By their ids."""
        self.client.indices.refresh(index=self.name(table))
        return {hit["_id"]: hit["_source"] for hit in helpers.scan(self.client, index=self.name(table))}

    def rows(self, table):
        return in_order(self.documents(table).values())

    def try_rows(self, table):
        try:
            return self.rows(table)
        except OpenSearchException:
            return None

    def get(self, table, key):
        """A document as it is at this moment, or None."""
        return self.client.get(index=self.name(table), id=key, ignore=404).get("_source")

    def definition(self, table):
        [definition] = self.client.indices.get(index=self.name(table)).values()
        return definition

    def all(self):
        return sorted(self.client.indices.get(index=f"{self.namespace}.*", expand_wildcards="all"))

    def assert_is_current(self, db, *tables):
        for table in tables:
            assert self.rows(table) == db.rows(table), table

    def drop(self):
        if self.server.process:
            for index in self.all():
                self.client.indices.delete(index=index)
        self.client.close()


def new_indexes(servers, tool, namespace):
    return Indexes(servers(tool, lambda: Search(tool)), namespace)
