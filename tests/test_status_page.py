"""The status page, in a real browser."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from servers import wait_for

pytestmark = pytest.mark.heavy

ODD_TABLE = '<b id="odd">\\t'


@pytest.fixture
def browser(cleanup, tmp_path):
    options = webdriver.ChromeOptions()
    for flag in "--headless", "--no-first-run", f"--user-data-dir={tmp_path}/browser":
        options.add_argument(flag)
    for feature in "gpu", "quic", "background-networking", "component-update", "sync":
        options.add_argument(f"--disable-{feature}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.binary_location = shutil.which("chromium")
    return cleanup.enter_context(webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))))


def read(browser, selector, value="found.textContent"):
    """A value of each element, read at one moment, since the page replaces its elements every second."""
    return browser.execute_script(f"return [...document.querySelectorAll('{selector}')].map(found => {value})")


def open_page(browser, run):
    browser.get(run.url)
    wait_for(lambda: read(browser, "#tables td"), "the page to show the status")


def test_its_charts_are_full_when_it_opens_and_it_draws_the_flow(db, new_pipeline, browser):
    table = '"' + ODD_TABLE.replace('"', '""') + '"'
    db.execute(f"CREATE TABLE {table} (id serial PRIMARY KEY)")
    pipeline = new_pipeline(db, "iceberg", "kafka")
    run = pipeline.start("--listen", "0").until_started()

    def write_and_count_samples():
        db.execute(f"INSERT INTO {table} SELECT FROM generate_series(1, 100)")
        return len(json.loads(run.get("/history.json")[1]))

    run.until(lambda: write_and_count_samples() > 10, "some history")
    open_page(browser, run)
    for points in read(browser, "polyline", "found.getAttribute(`points`)"):
        assert len({point.split(",")[1] for point in points.split()}) > 4
    assert read(browser, "#phase") == ["streaming"]

    name = f"{db.name}.{ODD_TABLE}"
    edges = read(browser, "#flow path", "[found.dataset.from, found.dataset.to]")
    assert sorted(edges) == sorted([["postgres", name], [name, "iceberg"], [name, "kafka"]])
    assert (read(browser, "#odd"), browser.get_log("browser")) == ([], [])
    run.stop()
    wait_for(lambda: read(browser, "#phase") == ["unreachable"], "the page to notice")


def test_with_3000_tables_it_shows_the_problem_first_and_finds_any_table(db, new_pipeline, browser):
    for thousand in range(3):
        db.execute("".join(f"CREATE TABLE t{thousand}{n:03} (id int PRIMARY KEY);" for n in range(1000)))
    run = new_pipeline(db, "print").start("--listen", "0").until_started()
    db.execute("CREATE TABLE without_key (v int)")
    run.until(lambda: run.status()["held_back"], "the new table to be held back", 200)

    open_page(browser, run)
    assert read(browser, "#count") == ["100 of 3,001 tables, problems first"]
    assert read(browser, "#tables td")[:2] == [f"{db.name}.without_key", "held back"]
    assert len(read(browser, "#flow g")) < 8
    browser.find_element(By.ID, "search").send_keys("T2999")
    assert read(browser, "#tables td:first-child") == [f"{db.name}.t2999"]
