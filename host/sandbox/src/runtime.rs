//! Sets up wasmtime for an experiment, compiles and links its guest, and runs the guest to its end.

use std::io::Read;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fthost_broker::{ProcessLimit, ProcessLimits};
use fthost_types::{Access, Bytes, Error, Reason, Result};
use wasmtime::component::{Component, HasSelf, Linker, ResourceTable};
use wasmtime::{Cache, CacheConfig, Config, Engine, Store, WasmBacktrace};
use wasmtime_wasi::p2::bindings::{Command, CommandPre};
use wasmtime_wasi::{FsPerms, I32Exit, WasiCtx};

use crate::bindings::{budget, runs, training, types};
use crate::componentize::{ModuleInfo, componentize};
use crate::experiment::Experiment;
use crate::host_state::HostState;
use crate::limits::{GuestMemory, MAX_HANDLES};

/// The largest Wasm file that is accepted.
const MAX_GUEST: Bytes = Bytes::mib(512);
/// A guest's stack is as large as a native program's, since an interpreter needs that to reach its own limit of
/// recursion.
const GUEST_STACK: usize = 8 << 20;

/// wasmtime reserves over 4 GiB of address space for each linear memory, which spares the guest all bounds checks.
/// Under a `ulimit -v` below this, guests are compiled with the checks instead.
const AMPLE_ADDRESS_SPACE: Bytes = Bytes::mib(16 << 10);
/// With bounds checks, a memory that outgrows its reservation moves to one that is this much larger than it needs.
const RESERVED_FOR_GROWTH: Bytes = Bytes::mib(64);
/// With bounds checks, the unmapped region on each side of a memory has this size, which is one Wasm page.
const GUARD: Bytes = Bytes(64 << 10);

/// How often a busy guest yields, and so how soon it can be stopped.
const EPOCH_INTERVAL: Duration = Duration::from_millis(20);

/// Runs the guest to its end, and returns its exit code. Dropping the future stops the guest and
/// cancels its runs; [`Broker::close`](fthost_broker::Broker::close) waits for them to be gone.
pub async fn run(experiment: Experiment) -> Result<u8> {
    let ulimits = ProcessLimits::current();
    let memory = GuestMemory::new(experiment.guest_memory, ulimits.tightest());
    let engine = new_engine(experiment.cache.as_deref(), memory.limit(), ulimits.address_space)?;
    let compiler = engine.clone();
    let path = experiment.guest.clone();
    let limit = memory.limit();
    let compiled = tokio::task::spawn_blocking(move || compile(&compiler, &path, limit)).await;
    let (component, module_info) = compiled.map_err(|cause| internal_error(cause.into()))??;
    experiment.compiled.store(true, Ordering::Relaxed);
    let command = link(&engine, &component).map_err(|cause| {
        let expected = "expected a WASI command that imports only WASI and fthost:train@0.1.0";
        bad_guest(&experiment.guest, &format!("{cause:#}; {expected}"))
    })?;

    let mut store = Store::new(&engine, host_state(&experiment, module_info, memory)?);
    store.limiter(|state| &mut state.memory);
    // wasmtime's fuel for host calls bounds the bytes that one call's arguments may copy out of the guest.
    store.set_hostcall_fuel(fthost_broker::CALL_LIMITS.call_bytes);
    store.set_epoch_deadline(1);
    store.epoch_deadline_async_yield_and_update(1);
    spawn_epoch_ticker(&engine);

    let call = async {
        let guest: Command = command.instantiate_async(&mut store).await?;
        guest.wasi_cli_run().call_run(&mut store).await
    };
    match call.await {
        Ok(result) => Ok(u8::from(result.is_err())),
        Err(trap) => exit_code_or_error(&trap),
    }
}

/// Advances the engine's epoch until the engine is dropped. Each tick makes a busy guest yield to the runtime.
fn spawn_epoch_ticker(engine: &Engine) {
    let weak_engine = engine.weak();
    std::thread::spawn(move || {
        while let Some(engine) = weak_engine.upgrade() {
            engine.increment_epoch();
            // The thread must not keep the engine alive while it sleeps.
            drop(engine);
            std::thread::sleep(EPOCH_INTERVAL);
        }
    });
}

fn internal_error(cause: wasmtime::Error) -> Error {
    Error::failed(Reason::Internal, format!("wasmtime: {cause:#}"))
}

fn bad_guest(path: &Path, found: &str) -> Error {
    Error::invalid(Reason::BadGuest, format!("{}: {found}", path.display()))
}

/// Configures wasmtime. `address_space` is the host's `ulimit -v`, if it has one.
fn new_engine(cache: Option<&Path>, guest_memory: Bytes, address_space: Option<ProcessLimit>) -> Result<Engine> {
    let open_cache = |folder: &Path| {
        let mut config = CacheConfig::new();
        // Recompressing a popular entry would take far more memory than the host otherwise does.
        config.with_directory(folder).with_optimized_compression_usage_counter_threshold(u64::MAX);
        // A cache that cannot be written only costs the time to compile.
        Cache::new(config).ok()
    };
    let mut config = Config::new();
    config.max_wasm_stack(GUEST_STACK).async_stack_size(GUEST_STACK + (2 << 20));
    if let Some(available) = address_space.map(|limit| limit.available())
        && available < AMPLE_ADDRESS_SPACE
    {
        // A third leaves room for a memory to move, or for a second memory.
        let reservation = guest_memory.min(Bytes::mib(available.ceil_mib() / 3));
        config.memory_reservation(reservation.0).memory_reservation_for_growth(RESERVED_FOR_GROWTH.0);
        config.memory_guard_size(GUARD.0);
    }
    Engine::new(config.epoch_interruption(true).cache(cache.and_then(open_cache))).map_err(internal_error)
}

/// Reads and compiles the guest at `path`. A core module is first made a component.
fn compile(engine: &Engine, path: &Path, guest_memory: Bytes) -> Result<(Component, ModuleInfo)> {
    let mut wasm = Vec::new();
    let io_error = |cause| Error::io(path.display(), &cause);
    let mut file = std::fs::File::open(path).map_err(io_error)?;
    file.by_ref().take(8).read_to_end(&mut wasm).map_err(io_error)?;
    if !wasm.starts_with(b"\0asm") {
        file.take(4096).read_to_end(&mut wasm).map_err(io_error)?;
        fthost_files::refuse_lfs_pointer(&wasm, &path.display().to_string())?;
        return Err(bad_guest(path, "is not a Wasm file; to train from a config, use `fthost train`"));
    }
    file.take(MAX_GUEST.0).read_to_end(&mut wasm).map_err(io_error)?;
    if Bytes::from(wasm.len()) > MAX_GUEST {
        return Err(bad_guest(path, &format!("is larger than the limit of {MAX_GUEST}")));
    }
    let mut module_info = ModuleInfo::default();
    if wasmparser::Parser::is_core_wasm(&wasm) {
        let not_convertible =
            |cause| bad_guest(path, &format!("is a core module that cannot be made a component: {cause}"));
        (wasm, module_info) = componentize(&wasm, guest_memory).map_err(not_convertible)?;
    }
    let component = Component::from_binary(engine, &wasm);
    Ok((component.map_err(|cause| bad_guest(path, &format!("is not valid Wasm: {cause:#}")))?, module_info))
}

/// Resolves the guest's imports, which may be only WASI and fthost's own interfaces.
fn link(engine: &Engine, component: &Component) -> wasmtime::Result<CommandPre<HostState>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    types::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    budget::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    runs::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    training::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    CommandPre::new(linker.instantiate_pre(component)?)
}

/// Gives the guest the standard streams, its arguments and the granted folders. It gets none of the host's
/// environment, and no network.
fn host_state(experiment: &Experiment, module_info: ModuleInfo, memory: GuestMemory) -> Result<HostState> {
    let mut wasi = WasiCtx::builder();
    if experiment.has_stdin {
        wasi.inherit_stdin();
    }
    wasi.inherit_stdout().inherit_stderr().allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
    wasi.arg(experiment.guest.file_name().unwrap_or_default().to_string_lossy()).args(&experiment.arguments);
    for grant in &experiment.grants {
        let permissions = if grant.access == Access::Write { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
        let mut names = vec![grant.guest_path.as_str()];
        // As in a config, a folder can also be named by its full path.
        if let Some(full_path) = grant.full_path.to_str()
            && full_path != grant.guest_path
        {
            names.push(full_path);
            // Go resolves a relative path only against `PWD`.
            if module_info.is_go && grant.guest_path == "." {
                wasi.env("PWD", full_path);
            }
        }
        for name in names {
            let opened = wasi.preopened_dir(&grant.host_path, name, permissions);
            opened.map_err(|cause| Error::invalid(Reason::BadFile, format!("{name}: {cause:#}")))?;
        }
    }
    let mut table = ResourceTable::new();
    table.set_max_capacity(MAX_HANDLES);
    let broker = experiment.broker.clone();
    Ok(HostState { wasi: wasi.build(), table, memory, broker, open_runs: 0, open_trainers: 0 })
}

/// Tells apart the ways in which a guest unwinds: it called `exit`, it passed one of our limits, or it trapped.
fn exit_code_or_error(trap: &wasmtime::Error) -> Result<u8> {
    if let Some(I32Exit(code)) = trap.downcast_ref() {
        return Ok(u8::try_from(*code).unwrap_or(1));
    }
    if let Some(error) = trap.downcast_ref::<Error>() {
        return Err(error.clone());
    }
    let backtrace = trap.downcast_ref::<WasmBacktrace>().map(|frames| format!("\n{frames}")).unwrap_or_default();
    Err(Error::failed(Reason::Trap, format!("the guest trapped: {}{backtrace}", trap.root_cause())))
}
