PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iprotos protos/secure_fcil/transport/v1/federation.proto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
STUBS := secure_fcil/transport/v1

.PHONY: demo test test-slow bench results lint stubs check-stubs check-wheel

demo: .venv/installed
	$(BIN)/secure-fcil demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

bench: .venv/installed-dev
	for name in features scaling federation encryption transport dpsgd dfil; do $(BIN)/python -m benchmarks.$$name || exit; done

results: .venv/installed-dev
	$(BIN)/python -m benchmarks.results

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/installed-dev
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

check-stubs: .venv/installed-dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/$(STUBS) $(STUBS)

# The demo from the wheel's files alone, which shows that the wheel lacks none.
check-wheel: .venv/installed
	rm -rf build/lib build/wheel
	$(BIN)/pip install --quiet --no-deps --target build/wheel .
	cd build/wheel && ../../$(BIN)/python -m secure_fcil demo --quiet

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
