MAIN := $(firstword $(wildcard main.ts) main.js)
BIN := node_modules/.bin
SDK := $(wildcard sdk/guest.wit sdk/wit/* sdk/builder/* sdk/src/runtime/*)

{{name}}.wasm: $(MAIN) $(SDK) node_modules/.package-lock.json
	node $(BIN)/fthost-build $(MAIN) $@ sdk/generated/inputs.mk

node_modules/.package-lock.json: package.json sdk/package.json
	npm install --ignore-scripts --no-audit --no-fund
	touch $@

# Types and lints. The build generates the contract's types.
check: {{name}}.wasm
	$(BIN)/tsc --project .
	$(BIN)/oxlint --deny-warnings --ignore-pattern node_modules --ignore-pattern sdk/generated

clean:
	rm -rf {{name}}.wasm sdk/generated

.PHONY: check clean
.DELETE_ON_ERROR:

# Every file that the last build imported.
-include sdk/generated/inputs.mk
