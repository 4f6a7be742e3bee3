//! Turns a core Wasm module into a component, so that a language needs only WASI preview 1.

use std::error::Error;

use fthost_types::Bytes;
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wasm_encoder::reencode::{Reencode, RoundtripReencoder};
use wasm_encoder::{ImportSection, MemorySection, MemoryType, Module, RawSection};
use wasmparser::{ImportSectionReader, MemorySectionReader, Parser, Payload};
use wit_component::{ComponentEncoder, StringEncoding, embed_component_metadata};

const TRAIN_WIT: &str = include_str!("../wit/train.wit");
/// WASI's interface for exiting with a code, to which a module's `proc_exit` is redirected.
const EXIT_WIT: &str = "package wasi:cli@0.2.12;
    interface exit { exit: func(status: result); exit-with-code: func(status-code: u8); }
    world exits { import exit; }";

const PAGES_PER_MIB: u64 = 16;
/// The size of the address space of a 32-bit linear memory.
const MAX_MEMORY_MIB: u64 = 4096;
/// The Wasm pages that the preview 1 adapter takes for its stack and its state.
const ADAPTER_PAGES: u64 = 2;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// What a core module's sections say about it.
#[derive(Clone, Copy, Default)]
pub struct ModuleInfo {
    /// Whether it exports `_start`, as a WASI command does.
    has_start: bool,
    /// Whether its toolchain embedded the WIT types of its imports.
    has_component_types: bool,
    /// Whether Go's compiler built it.
    pub is_go: bool,
}

impl ModuleInfo {
    fn read(module: &[u8]) -> Result<Self> {
        let mut info = Self::default();
        for payload in Parser::new(0).parse_all(module) {
            match payload? {
                Payload::ExportSection(exports) => {
                    info.has_start |= exports.into_iter().flatten().any(|export| export.name == "_start")
                }
                Payload::CustomSection(section) => {
                    info.has_component_types |= section.name().starts_with("component-type");
                    info.is_go |= section.name() == "go:buildid";
                }
                _ => {}
            }
        }
        Ok(info)
    }
}

/// Wraps `module` in a component with the WASI preview 1 adapter, and returns that with what it learnt of the module.
pub fn componentize(module: &[u8], guest_memory: Bytes) -> Result<(Vec<u8>, ModuleInfo)> {
    let module_info = ModuleInfo::read(module)?;
    let mut module = patch_for_adapter(module, module_info.is_go.then_some(guest_memory))?;
    embed_world(&mut module, EXIT_WIT, "exits")?;
    if !module_info.has_component_types {
        embed_world(&mut module, TRAIN_WIT, "experiment")?;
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

/// Appends to `module` the types of the `world` that `wit` defines.
fn embed_world(module: &mut Vec<u8>, wit: &str, world: &str) -> Result<()> {
    let mut resolve = wit_parser::Resolve::default();
    let package = resolve.push_str(world, wit)?;
    let world = resolve.select_world(&[package], Some(world))?;
    embed_component_metadata(module, &resolve, world, StringEncoding::UTF8)?;
    Ok(())
}

/// Rewrites `module` to work around two faults of the adapter. With `preallocated`, its memory starts at that size.
fn patch_for_adapter(module: &[u8], preallocated: Option<Bytes>) -> Result<Vec<u8>> {
    let mut patched = Module::new();
    for payload in Parser::new(0).parse_all(module) {
        match (payload?, preallocated) {
            (Payload::ImportSection(imports), _) => {
                patched.section(&redirect_proc_exit(imports)?);
            }
            (Payload::MemorySection(memories), Some(size)) => {
                patched.section(&preallocate(memories, size)?);
            }
            (other, _) => {
                if let Some((id, range)) = other.as_section() {
                    patched.section(&RawSection { id, data: module.get(range).ok_or("a section is cut short")? });
                }
            }
        }
    }
    Ok(patched.finish())
}

/// Makes `proc_exit` bypass the adapter, which would turn every exit code but 0 into 1.
fn redirect_proc_exit(imports: ImportSectionReader) -> Result<ImportSection> {
    let mut section = ImportSection::new();
    for import in imports.into_imports() {
        let import = import?;
        let (module_name, name) = match (import.module, import.name) {
            (WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, "proc_exit") => ("wasi:cli/exit@0.2.12", "exit-with-code"),
            other => other,
        };
        section.import(module_name, name, RoundtripReencoder.entity_type(import.ty)?);
    }
    Ok(section)
}

/// Gives each memory all of `size` from the start, so that the adapter's pages come at the very end. Go's heap would
/// otherwise grow over them. Pages that are never touched cost nothing.
fn preallocate(memories: MemorySectionReader, size: Bytes) -> Result<MemorySection> {
    // One MiB is left for tables, which count against the same limit.
    let mib = (size.0 >> 20).min(MAX_MEMORY_MIB).saturating_sub(1);
    let mut section = MemorySection::new();
    for memory in memories {
        let memory = RoundtripReencoder.memory_type(memory?)?;
        let minimum = memory.minimum.max(mib * PAGES_PER_MIB);
        section.memory(MemoryType { minimum, maximum: Some(minimum.saturating_add(ADAPTER_PAGES)), ..memory });
    }
    Ok(section)
}
