# Builds {{name}}.wasm from every .c file in this folder and below it.
# It installs its compiler into .venv, unless WASM_CC names another: `make WASM_CC="zig cc -target wasm32-wasi"`.

PYTHON ?= python3
ZIG_VERSION := 0.17.1
# zig's -O2 would turn `assert` off.
WASM_CFLAGS ?= -O2 -UNDEBUG -Wall -Wextra

ifndef WASM_CC
WASM_CC := .venv/bin/python -m ziglang cc -target wasm32-wasi
TOOLS := .venv/ziglang-$(ZIG_VERSION)
endif

FILES := $(sort $(patsubst ./%,%,$(shell find . -name '.?*' -prune -o -name '*.[ch]' -print)))
# process.c replaces libc's `abort`, so the linker must see it before any file that uses that.
SOURCES := sdk/process.c $(filter-out sdk/process.c %.h,$(FILES))
COMPILE := $(WASM_CC) $(WASM_CFLAGS) -Isdk $(SOURCES)

{{name}}.wasm: $(FILES) .build/command $(TOOLS)
	$(COMPILE) -o $@

# Rewritten only when a flag changes, or a file is added or removed.
.build/command: always
	@mkdir -p .build
	@echo $(COMPILE) | cmp -s - $@ || echo $(COMPILE) > $@

.venv/ziglang-$(ZIG_VERSION):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --disable-pip-version-check ziglang==$(ZIG_VERSION)
	touch $@

clean:
	rm -rf .build ./{{name}}.wasm

.PHONY: always clean
.DELETE_ON_ERROR:
