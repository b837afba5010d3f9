# Each target sets up what it needs. The C library alone builds with plain CMake: see docs/building.md.
PYTHON ?= python3
BUILD ?= build
CMAKE_FLAGS ?=

# Prefix of a recipe line: puts a Python that has the requirements of tools/$(1).txt first on the PATH.
with = python=$$(PYTHON="$(PYTHON)" tools/python-with $(1)) && export PATH="$$(dirname "$$python"):$$PATH" &&
configure = cmake -S . -B "$(BUILD)" --log-level=WARNING -DPython_EXECUTABLE="$$python" $(CMAKE_FLAGS)
everything = -DWARPMILL_PYTHON=ON -DWARPMILL_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
sources = $$(git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cu')

.PHONY: run test develop lint format clean

# The first GEMM of a Qwen3-30B-A3B layer: 16 experts with 256 tokens each on average.
run:
	@$(call with,build) $(configure) && cmake --build "$(BUILD)" --parallel 8 --target warpmill_cli >/dev/null
	"$(BUILD)/warpmill" bench fp8-offsets --m 4096 --n 1536 --k 2048 --groups 16

develop:
	@$(call with,test) $(configure) $(everything) && cmake --build "$(BUILD)" --parallel 8 >/dev/null

test: develop
	@$(call with,test) cd "$(BUILD)" && ctest --output-on-failure
	@$(call with,test) PYTHONPATH="$(CURDIR)/python" WARPMILL_BUILD="$(abspath $(BUILD))" "$$python" -m pytest $(PYTEST_FLAGS)

lint: develop
	@$(call with,lint) clang-format --dry-run -Werror $(sources) && tools/lint/tidy "$(BUILD)"
	@$(call with,lint) ruff format --check . && ruff check . && mypy

format:
	@$(call with,lint) clang-format -i $(sources) && ruff format . && ruff check --fix .

clean:
	rm -rf "$(BUILD)" python/warpmill/_core.abi3.so python/warpmill/warpmill-cli
