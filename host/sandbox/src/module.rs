//! Turns a core Wasm module into a component, so that a language needs only WASI preview 1.

use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wasmparser::{Parser, Payload};
use wit_component::{ComponentEncoder, StringEncoding, embed_component_metadata};

const CONTRACT: &str = include_str!("../wit/train.wit");

/// The error is the cause, in words.
pub fn componentize(mut module: Vec<u8>) -> Result<Vec<u8>, String> {
    let (mut has_start, mut has_types) = (false, false);
    for payload in Parser::new(0).parse_all(&module) {
        match payload.map_err(|cause| format!("is not valid Wasm: {cause}"))? {
            Payload::ExportSection(exports) => {
                has_start |= exports.into_iter().flatten().any(|export| export.name == "_start")
            }
            Payload::CustomSection(section) => has_types |= section.name().starts_with("component-type"),
            _ => {}
        }
    }
    let mut encode = || {
        if !has_types {
            let mut resolve = wit_parser::Resolve::default();
            let package = resolve.push_str("train.wit", CONTRACT)?;
            let world = resolve.select_world(&[package], Some("experiment"))?;
            embed_component_metadata(&mut module, &resolve, world, StringEncoding::UTF8)?;
        }
        let adapter =
            if has_start { WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER } else { WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER };
        // Go cannot allocate for the adapter before its runtime has started.
        let encoder = ComponentEncoder::default().realloc_via_memory_grow(true).module(&module);
        encoder?.adapter(WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, adapter)?.encode()
    };
    encode().map_err(|cause| format!("is a core module that cannot be made a component: {cause:#}"))
}
