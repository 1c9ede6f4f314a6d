PYTHON := .tools/venv/bin/python
TEST_PARTS := postgres mysql kafka python-demo python-test

.PHONY: demo test test-all lint bench

demo:
	@scripts/setup postgres python-demo
	cargo build --locked
	@$(PYTHON) scripts/demo.py target/debug/pipeline

test:
	@scripts/setup $(TEST_PARTS)
	cargo build --locked
	cargo test --locked --workspace
	$(PYTHON) -m pytest -q -n 3

# Also PostgreSQL 14, 17 and 18, MariaDB, and the Compose file.
test-all: test
	@scripts/setup postgres-14 postgres-17 postgres-18 mariadb compose
	$(PYTHON) -m pytest -q -n 3 -m heavy

lint:
	@scripts/setup python-demo python-test
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

bench:
	@scripts/setup $(TEST_PARTS) python-bench
	cargo build --locked --release
	$(PYTHON) scripts/bench.py target/release/pipeline $(WORKLOADS)
