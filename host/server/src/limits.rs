//! Every limit that no flag sets. `docs/server.md` states them.

use std::time::Duration;

use fthost_types::Bytes;

use crate::api::{JobRequest, Kind};

pub const CONNECTIONS: usize = 2048;
/// For a handshake, and for a request's head.
pub const GREETING: Duration = Duration::from_secs(10);
/// For a transfer that makes no progress.
pub const STALL: Duration = Duration::from_secs(20);
/// For each tenant: submissions, pushes, pulls and removals under way.
pub const TRANSFERS: usize = 16;

pub const REQUEST: Bytes = Bytes(64 << 10);
pub const GUEST: Bytes = Bytes::mib(512);
pub const NAME: usize = 200;
/// Of a job's `dirs`, and of its `writes`.
pub const FOLDERS: usize = 32;
/// Of the lasting folder's own folders, where a job's upload takes its place as the current folder.
pub const LASTING_FOLDERS: usize = 256;
pub const WORKERS: u64 = 32;
/// To check a config when it is submitted.
pub const PLANNING: Duration = Duration::from_secs(60);

/// Of folders within folders.
pub const DEPTH: usize = 32;
/// What a file or a folder counts as, at least.
pub const ENTRY: Bytes = Bytes(4096);
/// What a job counts as, until it is removed, if its folders lie too deep to be measured.
pub const UNMEASURED: Bytes = Bytes(1 << 50);
pub const LISTED: usize = 10_000;
pub const JOBS_PAGE: u64 = 1000;
pub const CURVES: Bytes = Bytes::mib(8);
pub const LOG_PAGE: Bytes = Bytes::mib(1);
/// The changes of each device's memory that are remembered.
pub const HISTORY: usize = 500;

/// How long a job gets to save a checkpoint, and then to end.
pub const SAVING: Duration = Duration::from_secs(60);
pub const ENDING: Duration = Duration::from_secs(5);

/// Of the host's memory, for a job's process besides its guest's own memory.
const CONFIG_PROCESS: Bytes = Bytes::mib(128);
const GUEST_PROCESS: Bytes = Bytes::mib(768);
/// The same for each worker on a card.
pub const CARD_WORKER: Bytes = Bytes::mib(2560);

/// Of the host's memory, for a job's process with its guest.
pub(crate) fn process_memory(request: &JobRequest) -> Bytes {
    match request.kind {
        Kind::Guest => GUEST_PROCESS + Bytes(request.guest_memory_bytes.unwrap_or(0)),
        Kind::Config => CONFIG_PROCESS,
    }
}
