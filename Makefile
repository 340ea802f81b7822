PYTHON ?= python3
VENV ?= .venv

# On a GPU the tests run one at a time, because the tuner flags a card that other processes use.
# Elsewhere many of them wait for a server, so there is one process more than cores.
PROCESSES = -n $$(nvidia-smi -L >/dev/null 2>&1 && echo 0 || expr $$(getconf _NPROCESSORS_ONLN) + 1) --maxprocesses 4
ON_OLDEST_TRITON = PYTHONPATH="$(CURDIR)/build/oldest" $(VENV)/bin/pytest -q -W ignore::DeprecationWarning
ON_CPU = TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=

.PHONY: run test test-oldest test-all test-servers test-libraries test-transformers check

run: $(VENV)/installed
	$(VENV)/bin/tiletune up $(if $(PORT),--port $(PORT))

test: $(VENV)/installed
	$(VENV)/bin/pytest -q $(PROCESSES)

# The code that faces Triton, on the oldest version that is supported.
test-oldest: build/oldest/installed
	$(ON_OLDEST_TRITON) -m oldest_triton $$(grep -rl --include='test_*.py' oldest_triton tests)

# For before a release: the long repeats too, and every kernel test on the oldest Triton.
test-all: test-oldest
	$(VENV)/bin/pytest -q $(PROCESSES) -m ''
	$(ON_OLDEST_TRITON) $(PROCESSES) -m '' -k 'not (sm_80 or gfx942)' tests/kernels

# Against the real vLLM and SGLang, on the CPU. They pin different packages, so each gets an environment.
test-servers: build/frameworks/vllm/installed build/frameworks/sglang/installed
	$(ON_CPU) build/frameworks/vllm/bin/python -m pytest -q tests/servers
	$(ON_CPU) build/frameworks/sglang/bin/python -m pytest -q tests/servers

# Against the real transformers, which is kept out of the environment.
test-transformers: build/transformers/installed
	PYTHONPATH="$(CURDIR)/build/transformers" $(VENV)/bin/pytest -q tests/integrations/test_transformers*.py

# Takes over the real fla, Liger, Mamba and Unsloth, on the CPU.
test-libraries: build/libraries/installed
	$(ON_CPU) PYTHONPATH="$(CURDIR)/build/libraries" $(VENV)/bin/pytest -q tests/libraries

check: $(VENV)/installed
	PATH="$(abspath $(VENV))/bin:$$PATH" scripts/check.sh

$(VENV)/installed: pyproject.toml setup.py constraints.txt scripts/set_up.sh
	scripts/set_up.sh $(PYTHON) $(VENV)
	touch $@

# Its interpreter needs an older numpy.
build/oldest/installed: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --upgrade --no-deps --target $(@D) triton==3.6.0 'numpy<2.4'
	touch $@

# accelerate's dependencies would bring a second torch.
build/transformers/installed: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) transformers==5.27.1
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) --no-deps accelerate
	touch $@

# Mamba comes as source, and its Triton kernels need none of its CUDA extensions.
build/libraries/installed: $(VENV)/installed
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(VENV)/bin/pip install --quiet --upgrade --no-deps --no-build-isolation \
		--target $(@D) fla-core==0.6.2 einops==0.8.2 liger-kernel==0.8.7 mamba-ssm==2.3.2.post1 unsloth==2026.10.9
	touch $@

build/frameworks/%/installed: $(VENV)/installed tests/servers/%.txt scripts/set_up_server.sh
	scripts/set_up_server.sh $(VENV) $* $(@D)
	touch $@
