"""The kinds of database that a test can run against."""

import pytest

OTHER_POSTGRES = [pytest.param(f"postgres-{version}", marks=pytest.mark.heavy) for version in (14, 17, 18)]

on_every_postgres = pytest.mark.parametrize("db", ["postgres", *OTHER_POSTGRES], indirect=True)
on_every_database = on_every_postgres
on_each_product = pytest.mark.parametrize("db", ["postgres"], indirect=True)
