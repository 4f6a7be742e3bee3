//! Turns a core Wasm module into a component, so that a language needs only WASI preview 1.

use std::error::Error;

use fthost_types::Bytes;
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wasm_encoder::reencode::{Reencode, RoundtripReencoder};
use wasm_encoder::{ImportSection, MemorySection, MemoryType, Module, RawSection};
use wasmparser::{Parser, Payload};
use wit_component::{ComponentEncoder, StringEncoding, embed_component_metadata};

const CONTRACT: &str = include_str!("../wit/train.wit");
const EXIT: &str = "package wasi:cli@0.2.12;
    interface exit { exit: func(status: result); exit-with-code: func(status-code: u8); }
    world exits { import exit; }";

const PAGES_PER_MIB: u64 = 16;
/// Its stack and its state.
const ADAPTER_PAGES: u64 = 2;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// What a module's sections say of it.
#[derive(Clone, Copy, Default)]
pub struct ModuleInfo {
    has_start: bool,
    has_types: bool,
    pub is_go: bool,
}

impl ModuleInfo {
    fn of(module: &[u8]) -> Result<Self> {
        let mut found = Self::default();
        for payload in Parser::new(0).parse_all(module) {
            match payload? {
                Payload::ExportSection(exports) => {
                    found.has_start |= exports.into_iter().flatten().any(|export| export.name == "_start")
                }
                Payload::CustomSection(section) => {
                    found.has_types |= section.name().starts_with("component-type");
                    found.is_go |= section.name() == "go:buildid";
                }
                _ => {}
            }
        }
        Ok(found)
    }
}

pub fn componentize(module: &[u8], guest_memory: Bytes) -> Result<(Vec<u8>, ModuleInfo)> {
    let module_info = ModuleInfo::of(module)?;
    let mut module = rewritten(module, module_info.is_go.then_some(guest_memory))?;
    for (wit, world) in
        [(EXIT, "exits"), (CONTRACT, "experiment")].into_iter().take(if module_info.has_types { 1 } else { 2 })
    {
        let mut resolve = wit_parser::Resolve::default();
        let package = resolve.push_str(world, wit)?;
        let world = resolve.select_world(&[package], Some(world))?;
        embed_component_metadata(&mut module, &resolve, world, StringEncoding::UTF8)?;
    }
    let adapter = if module_info.has_start {
        WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER
    } else {
        WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER
    };
    // Go cannot allocate for the adapter before its runtime has started.
    let encoder = ComponentEncoder::default().realloc_via_memory_grow(true).module(&module);
    let component = encoder.and_then(|encoder| encoder.adapter(WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, adapter)?.encode());
    Ok((component.map_err(|cause| format!("{cause:#}"))?, module_info))
}

/// Mends two faults of the adapter. It turns every exit code but 0 into 1. And Go's heap would grow
/// over its pages, so Go gets `all_memory` from the start, with those pages at the very end.
fn rewritten(module: &[u8], all_memory: Option<Bytes>) -> Result<Vec<u8>> {
    let mut out = Module::new();
    for payload in Parser::new(0).parse_all(module) {
        match (payload?, all_memory) {
            (Payload::ImportSection(imports), _) => {
                let mut section = ImportSection::new();
                for import in imports.into_imports() {
                    let import = import?;
                    let (from, name) = match (import.module, import.name) {
                        (WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, "proc_exit") => {
                            ("wasi:cli/exit@0.2.12", "exit-with-code")
                        }
                        other => other,
                    };
                    section.import(from, name, RoundtripReencoder.entity_type(import.ty)?);
                }
                out.section(&section);
            }
            (Payload::MemorySection(memories), Some(limit)) => {
                let mut section = MemorySection::new();
                for memory in memories {
                    let memory = RoundtripReencoder.memory_type(memory?)?;
                    // A MiB is left for tables. Pages that are never touched cost nothing.
                    let minimum = memory.minimum.max((limit.0 >> 20).min(4096).saturating_sub(1) * PAGES_PER_MIB);
                    section.memory(MemoryType {
                        minimum,
                        maximum: Some(minimum.saturating_add(ADAPTER_PAGES)),
                        ..memory
                    });
                }
                out.section(&section);
            }
            (other, _) => {
                if let Some((id, range)) = other.as_section() {
                    out.section(&RawSection { id, data: module.get(range).ok_or("a section is cut short")? });
                }
            }
        }
    }
    Ok(out.finish())
}
