# Builds {{name}}.wasm from main.py, every other .py file here, and requirements.txt.

PYTHON ?= python3
PIP := .venv/bin/python -m pip install --quiet --disable-pip-version-check
FIND_PY := find -L . \( -name '.?*' -o -name site-packages -o -path ./saves \) -prune -o -name '*.py' -type f -print

{{name}}.wasm: .build/sources .build/packages .venv/installed $(wildcard sdk/*/*.wit)
	.venv/bin/python sdk/builder.py main.py $@ --packages .build/packages

# Rewritten only when a source is changed, added or removed.
.build/sources: always
	@mkdir -p .build
	@$(FIND_PY) | tr '\n' '\0' | xargs -0 cksum > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

.build/packages: requirements.txt .venv/installed
	rm -rf $@ $@.new
	$(PIP) --no-compile --target $@.new 'PyYAML>=6' -r requirements.txt
	mv $@.new $@

.venv/installed: Makefile
	$(PYTHON) -m venv .venv
	$(PIP) componentize-py==0.25.1
	touch $@

# For editors and type checkers: put sdk and .build/bindings on their path.
bindings: .venv/installed
	rm -rf .build/bindings
	.venv/bin/python .venv/bin/componentize-py -d sdk/wit -d sdk/entry/command.wit -w fthost:python/command \
		bindings .build/bindings

clean:
	rm -rf .build {{name}}.wasm

.PHONY: always bindings clean
.DELETE_ON_ERROR:
