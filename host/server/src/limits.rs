//! Every limit that no flag sets. `docs/server.md` states them.

use std::time::Duration;

use fthost_types::Bytes;

use crate::api::{JobRequest, Kind};

pub const MAX_CONNECTIONS: usize = 2048;
/// For a handshake, and for a request's head.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// For a transfer that makes no progress.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// For each tenant: submissions, pushes, pulls and removals under way.
pub const MAX_TRANSFERS: usize = 16;

pub const MAX_REQUEST_SIZE: Bytes = Bytes(64 << 10);
pub const MAX_GUEST_SIZE: Bytes = Bytes::mib(512);
pub const MAX_NAME_CHARS: usize = 200;
/// Of a job's `dirs`, and of its `writes`.
pub const MAX_JOB_FOLDERS: usize = 32;
/// Of the lasting folder's own folders, where a job's upload takes its place as the current folder.
pub const MAX_LASTING_FOLDERS: usize = 256;
pub const MAX_WORKERS: u64 = 32;
/// To check a config when it is submitted.
pub const PLAN_TIMEOUT: Duration = Duration::from_secs(60);

/// Of folders within folders.
pub const DEPTH: usize = 32;
/// What a file or a folder counts as, at least.
pub const MIN_ENTRY_SIZE: Bytes = Bytes(4096);
/// What a job counts as, until it is removed, if its folders lie too deep to be measured.
pub const UNMEASURABLE_SIZE: Bytes = Bytes(1 << 50);
pub const MAX_LISTING_ENTRIES: usize = 10_000;
pub const JOBS_PAGE: u64 = 1000;
pub const CURVES: Bytes = Bytes::mib(8);
pub const MAX_LOG_PAGE: Bytes = Bytes::mib(1);
/// The changes of each device's memory that are remembered.
pub const MAX_HISTORY_SAMPLES: usize = 500;

/// How long a job gets to save a checkpoint, and then to end.
pub const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(60);
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Of the host's memory, for a job's process besides its guest's own memory.
const CONFIG_PROCESS_MEMORY: Bytes = Bytes::mib(128);
const GUEST_PROCESS_MEMORY: Bytes = Bytes::mib(768);
/// The same for each worker on a card.
pub const GPU_WORKER_MEMORY: Bytes = Bytes::mib(2560);

/// Of the host's memory, for a job's process with its guest.
pub(crate) fn process_memory(request: &JobRequest) -> Bytes {
    match request.kind {
        Kind::Guest => GUEST_PROCESS_MEMORY + Bytes(request.guest_memory_bytes.unwrap_or(0)),
        Kind::Config => CONFIG_PROCESS_MEMORY,
    }
}
