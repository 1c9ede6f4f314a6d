"""The manual is true: its commands and examples run, its links lead somewhere, and its reference is current."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import write_reference
from servers import ROOT, TOOLS, wait_for
from support.manual import DOCS, PAGES, Shell, code_blocks, console_steps, environment_with_binary, shows
from support.pipeline import BINARY, command

# A reader would type these again until the pipeline has caught up.
ONLY_LOOKS = ("pipeline peek", "pipeline status", "cat run.log", "grep ", "duckdb")


@pytest.mark.parametrize("name", ["postgres-to-iceberg", "kafka-alert"])
def test_a_tutorial_prints_what_it_shows(name, tmp_path, cleanup):
    shell = Shell(tmp_path, {"SANDBOX": str(tmp_path / "sandbox")})
    cleanup.callback(shell.close)
    cleanup.callback(shell.type, f"'{ROOT}/scripts/sandbox' stop")

    steps = console_steps(DOCS / f"tutorials/{name}.md")
    assert len(steps) > 15
    for typed, shown in steps:
        typed = typed.replace("source .tools/sandbox", "source $SANDBOX").replace("--listen 9100", "--listen 0")
        typed = typed.replace("mktemp -d", f"mktemp -d '{tmp_path}/XXXXXX'")

        def is_as_shown(typed=typed, shown=shown):
            output = shell.type(typed)
            print(f"$ {typed}\n{output}", end="")
            return shows(shown, output)

        if typed.startswith(ONLY_LOOKS):
            wait_for(is_as_shown, f"`{typed}` to print what the page shows", 60)
        else:
            assert is_as_shown(), typed
    assert not (tmp_path / "sandbox").exists()


OPERATORS = DOCS / "concepts/windows-and-joins.md"


def tables_after(words):
    """The page's tables that follow these words and a name, as lists of rows."""

    def value(cell):
        if re.fullmatch(r"\d\d:\d\d", cell):
            return f"2026-03-01 {cell}:00"
        return None if cell == "NULL" else int(cell) if cell.isdigit() else cell

    def rows(table):
        header, _, *body = [line.strip("| ").split(" | ") for line in table.splitlines()]
        return [dict(zip(header, map(value, cells), strict=True)) for cells in body]

    found = re.findall(rf"{words} `(\w+)`:\n\n((?:\|.*\n)+)", OPERATORS.read_text())
    return {name: rows(table) for name, table in found}


@pytest.mark.parametrize(
    "block", code_blocks(OPERATORS, "yaml")[1:], ids=lambda text: re.search(r"name: (\w+)", text)[1]
)
def test_a_window_or_join_gives_the_rows_that_its_example_shows(block, tmp_path):
    for table, rows in tables_after("Rows in").items():
        (tmp_path / f"{table}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "example.yaml").write_text(code_blocks(OPERATORS, "yaml")[0] + block)
    result = command("run", tmp_path / "example.yaml")
    assert result.returncode == 0, result.stderr

    name = re.search(r"name: (\w+)", block)[1]
    changes = [json.loads(line) for line in result.stdout.splitlines()]
    made = [{"op": change["op"]} | change["after"] for change in changes if change["table"] == name]
    assert made == [{"op": "c"} | row for row in tables_after("Rows out of")[name]]


@pytest.mark.parametrize("version", [2, 3])
def test_each_readers_snippet_reads_a_table_that_has_changed(version, db, new_pipeline, tmp_path):
    db.execute(
        "CREATE TABLE public.orders (id int PRIMARY KEY, region text NOT NULL, amount int, dropped int)",
        "ALTER TABLE public.orders REPLICA IDENTITY FULL",
        "INSERT INTO public.orders SELECT n, 'r' || n % 3, n FROM generate_series(1, 300) n",
    )
    pipeline = new_pipeline(db, "iceberg")
    pipeline.source["tables"] = f"{db.name}.public.orders"
    pipeline.sinks[0] |= {"table.properties.format-version": version, "partition.key": "public.orders:region"}
    pipeline.catch_up()
    db.execute(
        "DELETE FROM public.orders WHERE id % 7 = 0",
        "UPDATE public.orders SET amount = -1, region = 'r9' WHERE id % 11 = 0",
        "ALTER TABLE public.orders ADD note text, DROP dropped",
        "UPDATE public.orders SET note = 'new' WHERE id % 13 = 0",
    )
    pipeline.catch_up()
    expected = db.value("SELECT json_agg(o ORDER BY id) FROM public.orders o")

    page = DOCS / "how-to/read-tables.md"
    for snippet in code_blocks(page, "python"):
        show = "import json, polars; print(json.dumps(polars.DataFrame(orders).sort('id').to_dicts()))"
        printed = subprocess.check_output([sys.executable, "-c", snippet + show], cwd=tmp_path, text=True)
        assert json.loads(printed.splitlines()[-1]) == expected, snippet

    # DuckDB's extensions come as Python packages here, so `INSTALL` is given their files.
    packages = TOOLS.glob("venv/lib/*/site-packages/duckdb_extension_*/extensions/*/*.duckdb_extension")
    install = f"SET extension_directory = '{tmp_path}';" + "".join(f"INSTALL '{file}';" for file in packages)
    [snippet] = code_blocks(page, "sql")
    duckdb = [TOOLS / "venv/bin/duckdb", "-json", "-cmd", install, "-c", snippet]
    assert sorted(json.loads(subprocess.check_output(duckdb, cwd=tmp_path)), key=lambda row: row["id"]) == expected


CI_JOB = code_blocks(DOCS / "how-to/ci.md", "yaml")[1]


def test_the_ci_job_is_quiet_on_an_untouched_repository_and_reports_each_edit(tmp_path):
    repository, temporary = tmp_path / "repository", tmp_path / "temporary"
    shutil.copytree(ROOT / "pipelines", repository / "pipelines", ignore=shutil.ignore_patterns(".*", "warehouse"))
    (repository / "pipelines/tests/orders.yaml").write_text(code_blocks(DOCS / "how-to/ci.md", "yaml")[0])
    columns = [{"name": "id", "type": "INT NOT NULL"}, {"name": "amount", "type": "INT"}]
    tables = [{"id": ["public", table], "key": ["id"], "columns": columns} for table in ("orders", "customers")]
    schema = {"version": 1, "patterns": ["shop.public.orders", "shop.public.customers"], "tables": tables}
    (repository / "pipelines/orders.schema.json").write_text(json.dumps(schema))
    temporary.mkdir()

    environment = environment_with_binary() | {"RUNNER_TEMP": str(temporary), "GITHUB_BASE_REF": "main"}

    def shell(script):
        return subprocess.check_output(["bash", "-eo", "pipefail", "-c", script], cwd=repository, env=environment)

    def annotations():
        steps = yaml.safe_load(CI_JOB)["jobs"]["check"]["steps"][2:]
        output = "".join(shell(step["run"]).decode() for step in steps)
        return [line for line in output.splitlines() if line.startswith("::")]

    commit = "git add -A && git -c user.name=test -c user.email=test@example.com commit -qm edit"
    shell(f"git init -q && {commit} && git update-ref refs/remotes/origin/main HEAD")
    # Every check of a Paimon sink reminds of its compaction job.
    [reminder] = annotations()
    assert reminder.startswith("::notice file=pipelines/orders-to-paimon.yaml") and "does not compact" in reminder

    shell("git mv pipelines/user-spend.yaml 'pipelines/user spend.yaml'; rm pipelines/tests/*")
    shell("git checkout -q pipelines/tests/orders.yaml; git rm -q pipelines/unpaid-orders.yaml")
    shell(f"sed -i.old 's/size: 10m/size: 20m/' pipelines/card-fraud.yaml; rm pipelines/*.old; {commit}")
    found = "\n".join(annotations())
    for words in "unpaid-orders.yaml is removed", "user-spend.yaml is renamed", "state would be reset":
        assert words in found


@pytest.mark.heavy
def test_the_ci_job_installs_a_release_archive_and_refuses_another(tmp_path):
    subprocess.run([ROOT / "scripts/release", BINARY, tmp_path], check=True)
    [archive] = tmp_path.glob("*.tar.gz")
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    assert archive.with_suffix(".gz.sha256").read_text() == f"{checksum}  {archive.name}\n"

    def install(checksum):
        variables = {"ARCHIVE": archive.as_uri(), "SHA256": checksum, "GITHUB_PATH": str(tmp_path / "path")}
        script = yaml.safe_load(CI_JOB)["jobs"]["check"]["steps"][1]["run"]
        environment = environment_with_binary() | variables | {"RUNNER_TEMP": str(tmp_path)}
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment).returncode

    assert (install("0" * 64), install(checksum)) == (1, 0)
    installed = (tmp_path / "path").read_text().strip() + "/pipeline"
    assert subprocess.check_output([installed, "--version"], text=True) == command("--version").stdout


@pytest.mark.heavy
def test_actionlint_accepts_the_ci_job_and_the_release_workflow(tmp_path):
    (tmp_path / "pipelines.yml").write_text(CI_JOB)
    workflows = [tmp_path / "pipelines.yml", ROOT / ".github/workflows/release.yml"]
    tools = TOOLS / "conda/actionlint/bin"
    assert subprocess.run([tools / "actionlint", "-shellcheck", tools / "shellcheck", *workflows]).returncode == 0


def test_every_complete_file_in_the_manual_is_valid(tmp_path):
    blocks = [block for page in PAGES for block in code_blocks(page, "yaml")]
    complete = [block for block in blocks if re.search("^source:", block, re.MULTILINE)]
    assert len(complete) > 10
    for number, text in enumerate(complete):
        (tmp_path / f"{number}.yaml").write_text(text)
    result = command("validate", "--strict", *tmp_path.glob("*.yaml"))
    assert result.returncode == 0, result.stdout


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    broken, linked = [], set()
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []
    assert [page for page in PAGES[1:] if page not in linked] == []


def tracked_text(*patterns):
    files = subprocess.check_output(["git", "ls-files", *patterns], cwd=ROOT, text=True).splitlines()
    return "".join((ROOT / file).read_text() for file in files)


def test_every_page_that_the_code_names_exists():
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", tracked_text("*.rs", "*.py", "*.yaml", "*.yml", "*.rules")))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_tables_of_keys_are_current_and_cover_every_block():
    schema = json.loads(command("json-schema").stdout)
    pages = {page.name: page.read_text() for page in DOCS.glob("reference/*.md")}
    outdated = [name for name, text in pages.items() if write_reference.with_tables(text, schema) != text]
    assert outdated == [], "run `make reference`"
    assert set(write_reference.TABLE.findall("".join(pages.values()))) == set(write_reference.blocks(schema))


def test_the_page_of_errors_has_every_code_and_quotes_real_texts():
    page = (DOCS / "reference/errors.md").read_text()
    codes = re.findall(r'^    \w+ = "([\w-]+)",', (ROOT / "crates/core/src/code.rs").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"^### `(.*)`", page, re.MULTILINE)) == sorted(codes)

    source = re.sub(r"\\\n\s*", "", tracked_text("*.rs"))
    texts = [text for cell in re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE) for text in cell.split("`")[1::2]]
    assert len(texts) > 50
    assert [part for text in texts for part in text.split("…") if part.strip() not in source] == []
