# Cargo knows what has changed. The script is `cargo build --release --target wasm32-wasip2`, once it has got that target.
.PHONY: {{name}}.wasm
{{name}}.wasm:
	cargo fetch --target wasm32-wasip2
	built=$$(scripts/build-guest experiment) && cp "$$built" $@
