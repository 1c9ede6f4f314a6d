"""What `validate` says of a Paimon sink, and the manual's example."""

import shutil
import subprocess

import pytest

from servers import ROOT
from servers.common import installed
from support.kinds import new_server
from support.manual import DOCS, code_blocks
from support.pipeline import command
from support.shop import create_shop

FILE = """\
source:
  type: file
  tables:
    - name: t
      path: t.jsonl
      columns: id INT, n INT, ratio DOUBLE, at TIMESTAMP
      primary-keys: id, at
sink:
  type: paimon
  catalog.properties.warehouse: warehouse
"""


def test_validate_says_that_the_tables_need_the_compaction_job(check):
    result = check(FILE, "--strict")
    assert result.returncode == 0, result.stdout
    assert ("does not compact" in result.stdout, "dedicated compaction job" in result.stdout) == (True, True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("sink:", "sink:\n  table.properties.deletion-vectors.enabled: true", "would not see rows"),
        ("sink:", "sink:\n  table.properties.merge-engine: first-row", "would not be its latest change"),
        ("sink:", "sink:\n  table.properties.changelog-producer: input", "streaming readers would see no rows"),
        ("sink:", "sink:\n  table.properties.scan.mode: compacted-full", "would not see rows"),
        ("sink:", "sink:\n  table.properties.bucket-key: id", "other buckets"),
        ("sink:", "sink:\n  table.properties.bucket: -1", "table.properties.bucket"),
        ("sink:", "sink:\n  table.properties.pipeline.lineage: x", "the sink sets it itself"),
        ("sink:", "sink:\n  catalog.properties.metastore: hive", "filesystem"),
        ("sink:", "sink:\n  partition.key: t:n", "its partition column n is not in its key"),
        ("sink:", "sink:\n  partition.key: t:at", "its partition column at is TIMESTAMP"),
        ("sink:", "sink:\n  partition.key: t:day(at)", "compute a column in a transform"),
        ("warehouse: warehouse", "warehouse: hdfs://127.0.0.1/paimon", "hdfs"),
        ("keys: id", "keys: ratio", "its key's column ratio is DOUBLE"),
        ("n INT", "_KEY_n INT", "keeps the column name _KEY_n"),
        ("name: t", "name: t$files", "a name in Paimon cannot"),
    ],
)
def test_validate_refuses_what_paimon_would_misread(check, old, new, words):
    result = check(FILE.replace(old, new))
    assert (result.returncode, words in result.stdout) == (2, True), result.stdout


@pytest.mark.heavy
def test_the_example_follows_the_shop_and_the_guides_snippet_reads_it(servers, cleanup, tmp_path):
    server = cleanup.enter_context(new_server("postgres", {}))
    shop = cleanup.enter_context(create_shop(server))
    shop.execute("DELETE FROM orders WHERE id % 100 > 0; ALTER TABLE orders REPLICA IDENTITY FULL")
    file = shutil.copy(ROOT / "pipelines/orders-to-paimon.yaml", tmp_path)
    environment = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGPASSWORD": "cdc"}
    for change in (
        "SELECT",
        "UPDATE orders SET placed_at = '2001-02-03' WHERE id = 100; DELETE FROM orders WHERE id = 200",
    ):
        shop.execute(change)
        for arguments in ["run", file, "--until-caught-up"], ["verify", file]:
            result = command(*arguments, env=environment)
            assert result.returncode == 0, result.stdout + result.stderr

    [snippet] = code_blocks(DOCS / "how-to/database-to-paimon.md", "python")
    snippet = snippet.replace("/data/paimon", str(tmp_path / "warehouse"))
    show = "print(len(orders), orders['placed_in'].to_pylist().count('2001-02'))"
    assert subprocess.check_output([installed("pypaimon") / "bin/python", "-c", snippet + show]) == b"1999 1\n"
