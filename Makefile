PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: install demo test lint reference site bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: install
	$(BIN)/leanrec demo

# Some tests need two threads, even on a machine with one processor.
test: install
	NUMBA_NUM_THREADS=2 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	PYTHONUTF8=1 $(BIN)/python scripts/reference.py > docs/reference.md

site: install
	$(BIN)/mkdocs build

.venv-peers/installed: benchmarks/peers.txt pyproject.toml
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --requirement benchmarks/peers.txt --editable .
	$(PEERS)/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

# The benchmarks on real rows run only with DATA=folder. One that misses does not stop the rest.
GENERATED := "training_step.py $(PEERS)/python" "text_race.py build/text $(PEERS)/python" \
	batch_scoring.py overheads.py
REAL := "ml1m_race.py $(DATA) $(PEERS)/python" "method_steps.py $(DATA)" "serving.py $(DATA)" \
	"ranking_speed.py $(DATA) $(PEERS)/python"

bench: install .venv-peers/installed
	@status=0; for line in $(GENERATED) $(if $(DATA),$(REAL)); do \
		$(BIN)/python benchmarks/$$line || status=1; \
	done; exit $$status
