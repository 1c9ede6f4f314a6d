"""Writes docs/pipeline.schema.json, and the manual's tables of keys, from what the binary says of its own keys.

Usage: scripts/write_reference.py BINARY

A table stands between `<!-- keys: BLOCK -->` and `<!-- end -->`. BLOCK is a name such as `window`, `sink kafka` or
`source kafka tables`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
TABLE = re.compile(r"<!-- keys: (.+?) -->\n.*?<!-- end -->", re.DOTALL)

Schema = dict[str, Any]


def blocks(schema: Schema) -> dict[str, Schema]:
    """The schema of every kind of block, by its name."""

    def named(name: str, block: Schema) -> Iterator[tuple[str, Schema]]:
        for case in block.get("allOf", []):
            yield from named(f"{name} {case['if']['properties']['type']['const']}", case["then"])
        if "allOf" not in block:
            yield name, block
            for key, value in block["properties"].items():
                if "else" in value:
                    yield from named(f"{name} {key}", value["else"])

    roots = {"pipeline": schema["properties"]["pipeline"]} | schema["definitions"]
    return {name: block for root in roots.items() for name, block in named(*root)}


def keys(block: Schema) -> dict[str, Schema]:
    """A prefix is given with a `*` after it."""
    prefixes = {re.sub(r"[\^\\]", "", pattern) + "*": value for pattern, value in block["patternProperties"].items()}
    return dict(block["properties"]) | prefixes


def table(block: Schema) -> str:
    required = block["required"]
    lines = ["| Key | Meaning |", "|---|---|"]
    ignored = []
    for name, key in sorted(keys(block).items(), key=lambda item: (item[0] not in required, item[0])):
        if key.get("deprecated"):
            ignored.append(f"`{name}`")
        elif "description" not in key:
            raise ValueError(f"the key `{name}` has no text. Give it one with `Options::explain`")
        else:
            lines.append(f"| `{name}`{' (required)' if name in required else ''} | {key['description']} |")

    if ignored:
        summary = "<details><summary>Keys that are accepted from Flink CDC's files, and have no effect</summary>"
        lines += ["", summary, "", ", ".join(ignored), "", "</details>"]
    return "\n".join(lines)


def with_tables(page: str, schema: Schema) -> str:
    known = blocks(schema)
    return TABLE.sub(lambda found: f"<!-- keys: {found[1]} -->\n{table(known[found[1]])}\n<!-- end -->", page)


def main(binary: str) -> None:
    text = subprocess.run([binary, "json-schema"], check=True, capture_output=True, text=True).stdout
    (DOCS / "pipeline.schema.json").write_text(text)
    for page in DOCS.rglob("*.md"):
        page.write_text(with_tables(page.read_text(), json.loads(text)))


if __name__ == "__main__":
    main(sys.argv[1])
