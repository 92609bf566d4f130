BIN := .venv/bin
READY := .venv/.ready
# The plain torch that `make bench` races against. Both files do the same work.
BASELINE ?= $(firstword $(wildcard ../shared/baseline.py) scripts/plain_torch.py)

.PHONY: demo test bench lint format setup pins

demo: $(READY)  ## Run a whole subnet here. Options: make demo ARGS="--data book.txt"
	@$(BIN)/gauntlet demo $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

bench: $(READY)  ## Time the kernels against plain torch
	@$(BIN)/python scripts/bench.py --baseline $(BASELINE) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

setup: $(READY)

pins:  ## Write constraints.txt from the versions that .venv holds now
	{ head -n 1 constraints.txt; $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu//'; } > .venv/pins
	mv .venv/pins constraints.txt

$(READY): pyproject.toml constraints.txt scripts/install.sh
	@sh scripts/install.sh .venv --editable '.[dev]'
	@touch $@
