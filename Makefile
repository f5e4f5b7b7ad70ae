# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
TOY_MODEL := local:HuggingFaceTB/SmolLM2-360M-Instruct
# Or each of the many processes that the tests start would compile the library anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: $(VENV)/demo-installed
	@echo "This demo runs SmolLM2-360M, a toy-sized model (720 MB, fetched once) that gets only easy questions right."
	@echo "For real work name a better one: --model local, ollama:NAME, anthropic:NAME, openai:NAME or google:NAME."
	$(BIN)/codeagent ask "What is the average price?" examples/rides.csv --type float --model $(TOY_MODEL)

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

bench: $(VENV)/dev-installed
	$(INSTALL) --editable ".[bench]"
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "codeagent needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing codeagent into $(VENV) ..."
	$(INSTALL) --editable ".[data,local]"
	@touch $@

$(VENV)/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing codeagent and its test tools into $(VENV) ..."
	$(INSTALL) --editable ".[data,local,store,postgres,mysql,memory,embeddings,redis,optimize,serve,mcp,otel,dask,dev]"
	@touch $@ $(VENV)/demo-installed
