PYTHON ?= python3
VENV ?= .venv

.PHONY: run test check

run: $(VENV)/installed
	$(VENV)/bin/tiletune up $(if $(PORT),--port $(PORT))

# On a GPU the tests run one at a time, because the tuner flags a card that other processes use.
# Elsewhere many of them wait for a server, so there is one process more than cores.
test: $(VENV)/installed
	$(VENV)/bin/pytest -q -n $$(nvidia-smi -L >/dev/null 2>&1 && echo 0 || expr $$(getconf _NPROCESSORS_ONLN) + 1) --maxprocesses 4

check: $(VENV)/installed
	PATH="$(abspath $(VENV))/bin:$$PATH" scripts/check.sh

$(VENV)/installed: pyproject.toml scripts/set_up.sh
	scripts/set_up.sh $(PYTHON) $(VENV)
	touch $@
