PYTHON := .tools/venv/bin/python
TEST_PARTS := postgres mysql mongodb kafka kinesis s3 iceberg paimon opensearch python-clients python-duckdb python-test

# `make bench PROFILE=release` gives figures that can be published.
PROFILE := quick

.PHONY: demo sandbox sandbox-kafka sandbox-stop test-setup test test-all simulate fuzz conformance faults lint reference bench release

demo:
	@scripts/setup postgres
	cargo build --locked --no-default-features --features postgres,iceberg
	@scripts/demo target/debug/pipeline

# These start the tutorials' servers, and leave them running. They build the binary only if none is on the PATH.
sandbox:
	@SERVERS_ONLY=$$(command -v pipeline) scripts/setup postgres python-duckdb
	@command -v pipeline >/dev/null || cargo build --locked
	@scripts/sandbox postgres docs/tutorials/shop.sql
	@echo "PostgreSQL is running. Next: source .tools/sandbox/env"

sandbox-kafka:
	@SERVERS_ONLY=$$(command -v pipeline) scripts/setup kafka
	@command -v pipeline >/dev/null || cargo build --locked
	@scripts/sandbox kafka
	@echo "Kafka is running. Next: source .tools/sandbox/env"

sandbox-stop:
	@scripts/sandbox stop

test-setup:
	@scripts/setup $(TEST_PARTS)

test: test-setup
	cargo build --locked
	cargo test --locked --workspace
	$(PYTHON) -m pytest -q -n 3

# Also PostgreSQL 14, 17 and 18, MariaDB, OpenSearch 3, Elasticsearch, Azurite, Debezium, Hive, a mock of Glue, Spark, Flink, Kubernetes, a browser, Prometheus, the Compose file, Wagtail, Nexmark and an upgrade from the release.
test-all: test
	@scripts/setup postgres-14 postgres-17 postgres-18 mysql-9.6 mariadb opensearch-3 elasticsearch azure browser prometheus compose debezium spark flink kubernetes actionlint hive2 hive3 python-catalogs python-spark wasm pypaimon released wagtail nexmark
	$(PYTHON) -m pytest -q -n 3 -m heavy

# SEED=N replays one schedule, and SCHEDULES=N runs another number of them.
simulate:
	cargo test --locked --workspace --test schedules $(if $(SEED),random_faults -- --nocapture)

# Fuzzes each of our own parsers for a minute, or for SECONDS. It needs `cargo install cargo-fuzz --locked`.
fuzz:
	cp Cargo.lock fuzz/
	for target in $$(cargo fuzz list); do \
	  cargo fuzz run --dev --sanitizer none $$target -- -max_total_time=$(or $(SECONDS),60) -timeout=10 || exit; \
	done

# Runs every case of one source or sink, such as `make conformance CONNECTOR=iceberg`.
conformance:
	@scripts/setup $(TEST_PARTS) $(if $(filter mariadb,$(CONNECTOR)),mariadb) $(if $(filter iceberg-%,$(CONNECTOR)),hive2 hive3 python-catalogs) \
	  $(if $(filter elasticsearch-%,$(CONNECTOR)),opensearch-3 elasticsearch)
	cargo build --locked
	$(PYTHON) -m pytest -q -n 3 tests/conformance -m "connector(name='$(CONNECTOR)')"

# FAULTS and SEED are for each of the campaign's ten pipelines.
faults:
	@scripts/setup $(TEST_PARTS)
	cargo build --locked --profile $(PROFILE)
	PIPELINE_BINARY=target/$(PROFILE)/pipeline FAULTS=$(or $(FAULTS),170) $(PYTHON) -m pytest -q -n 3 -m "" -rP --timeout=0 tests/test_faults.py

lint:
	@scripts/setup python-clients python-test
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

# Writes the JSON Schema and the manual's tables of keys, after a key has been added or explained anew.
reference:
	cargo build --locked
	python3 scripts/write_reference.py target/debug/pipeline

# WORKLOADS takes the arguments of scripts/bench.py, such as "window --runs 1".
bench:
	@scripts/setup $(TEST_PARTS) debezium flink nexmark python-bench
	cargo build --locked --profile $(PROFILE)
	$(PYTHON) scripts/bench.py target/$(PROFILE)/pipeline $(WORKLOADS)

release:
	cargo build --locked --release
	@scripts/release target/release/pipeline target
