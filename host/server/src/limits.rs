//! Every limit that no flag sets. `docs/server.md` states them.

use std::time::Duration;

use fthost_types::Bytes;

use crate::api::{JobRequest, Kind};

/// The most connections that are open at once.
pub const MAX_CONNECTIONS: usize = 2048;
/// How long a client may take for the TLS handshake, and for the headers of each request.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a transfer may make no progress.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The most submissions, pushes, pulls and removals that one tenant may have in progress.
pub const MAX_TRANSFERS: usize = 16;

/// The largest JSON of a [`JobRequest`].
pub const MAX_REQUEST_SIZE: Bytes = Bytes(64 << 10);
/// The largest Wasm file of a guest.
pub const MAX_GUEST_SIZE: Bytes = Bytes::mib(512);
/// The longest name of a job.
pub const MAX_NAME_CHARS: usize = 200;
/// The most entries in a job's `dirs`, and in its `writes`.
pub const MAX_JOB_FOLDERS: usize = 32;
/// The most subfolders of the lasting folder that a job sees when its own upload is the current folder.
pub const MAX_LASTING_FOLDERS: usize = 256;
/// The most GPU workers that a job may ask for.
pub const MAX_WORKERS: u64 = 32;
/// How long planning a submitted config may take.
pub const PLAN_TIMEOUT: Duration = Duration::from_secs(60);

/// The deepest that folders may be nested.
pub const MAX_FOLDER_DEPTH: usize = 32;
/// The longest path that a tenant may name.
pub const MAX_PATH_BYTES: usize = 1024;
/// The least that a file or a folder counts against the disk quota.
pub const MIN_ENTRY_SIZE: Bytes = Bytes(4096);
/// What a job counts against the disk quota, until it is removed, if its folders are nested too deeply to be measured.
pub const UNMEASURABLE_SIZE: Bytes = Bytes(1 << 50);
/// The most entries in the listing of a folder.
pub const MAX_LISTING_ENTRIES: usize = 10_000;
/// The most jobs in one response.
pub const MAX_JOBS_PAGE: u64 = 1000;
/// The size limit of a job's `curves` log, which holds its metrics.
pub const MAX_CURVES_SIZE: Bytes = Bytes::mib(8);
/// The most of a log that one response holds.
pub const MAX_LOG_PAGE: Bytes = Bytes::mib(1);
/// How many changes of each memory pool's reservations the server remembers.
pub const MAX_HISTORY_SAMPLES: usize = 500;

/// How long a job that is being stopped gets to save a checkpoint.
pub const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a job's process gets to exit after its socket is closed, before it is killed.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The host memory for the process of a job that runs a config.
const CONFIG_PROCESS_MEMORY: Bytes = Bytes::mib(128);
/// The host memory for the process of a job that runs a guest, without the guest's own memory.
const GUEST_PROCESS_MEMORY: Bytes = Bytes::mib(768);
/// The host memory for each GPU worker.
pub const GPU_WORKER_MEMORY: Bytes = Bytes::mib(2560);

/// Returns the host memory for a job's own process, including its guest.
pub(crate) fn process_memory(request: &JobRequest) -> Bytes {
    match request.kind {
        Kind::Guest => GUEST_PROCESS_MEMORY + Bytes(request.guest_memory_bytes.unwrap_or(0)),
        Kind::Config => CONFIG_PROCESS_MEMORY,
    }
}
