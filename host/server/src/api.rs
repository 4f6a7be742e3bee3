//! The types that travel over HTTP. Times are seconds since 1970.
//!
//! Field names are keys that users' programs read, and the database stores some of them, so fields may be added but not
//! renamed. On a `ToSchema` type, the type's name and each `///` comment are part of the published OpenAPI document.
//! Notes that are only for readers of this file use `//`.

use fthost_types::{Error, ErrorCode, Reason};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The top-level name under which a tenant finds its jobs' results, as `jobs/ID`.
pub const RESULTS: &str = "jobs";
/// The folder that every job may write, and that is private to each job.
pub const SAVES: &str = "saves";
/// The content type of a body that holds a folder.
pub const TAR: &str = "application/x-tar";

/// Returns the error for a request that is malformed or asks for too much.
pub(crate) fn bad_request(message: impl Into<String>) -> Error {
    Error::invalid(Reason::BadRequest, message)
}

// What a job runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A Wasm experiment.
    #[default]
    Guest,
    /// One run, from a YAML or JSON config.
    Config,
}

// What a tenant asks for when it submits a job. The database stores it, with defaults filled in.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobRequest {
    pub name: String,
    pub kind: Kind,
    /// For a guest.
    pub arguments: Vec<String>,
    /// The path under which the job finds each uploaded folder, in the order of the `dir` parts.
    pub dirs: Vec<String>,
    /// Folders that it may write, besides `saves` and a config's `output_dir`.
    pub writes: Vec<String>,
    /// One entry for each device: `auto`, `cpu`, `cuda`, or a device's name. Runs train on all together. By default one `auto`.
    pub devices: Vec<String>,
    /// Its budget on each device. By default the tenant's cap.
    pub memory_bytes: Option<u64>,
    /// For a guest's own memory. By default the server's limit.
    pub guest_memory_bytes: Option<u64>,
    /// How many workers it has on cards at once, each of which takes host memory too.
    pub workers: Option<u64>,
    /// For all of those together, in place of `workers`.
    pub host_memory_bytes: Option<u64>,
    pub threads: Option<usize>,
    /// By default the tenant's cap.
    pub timeout_seconds: Option<f64>,
    /// Whether a guest starts again after the server has stopped. A config always goes on.
    pub restart: bool,
    /// Whether a config's report, and any error, is printed as JSON.
    pub json: bool,
}

// Where a job is in its life cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    /// The server stopped under a guest that had not asked to be restarted.
    Interrupted,
}

impl State {
    /// Whether the job has ended for good.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    /// Returns the state's name in JSON, in the database and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
        }
    }
}

// An error as the API shows it, and as the database stores it for a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// `invalid`, `over-budget`, `denied`, `cancelled` or `failed`.
    #[schema(value_type = String)]
    pub code: ErrorCode,
    /// A stable word that programs may match on.
    #[schema(value_type = String)]
    pub reason: Reason,
    pub message: String,
}

impl From<Error> for Problem {
    fn from(Error { code, reason, message, .. }: Error) -> Self {
        Self { code, reason, message }
    }
}

/// The body of every answer that is not a success.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Refusal {
    #[schema(value_type = Problem)]
    pub error: Error,
}

/// What a job is doing, or did last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Activity {
    /// The most that the plans of its runs and trainers took at once, on all its devices together.
    pub planned_bytes: u64,
    /// The same as the system measured.
    pub peak_bytes: u64,
    pub step: Option<u64>,
    pub total_steps: Option<u64>,
    pub loss: Option<f64>,
}

// A job as the API shows it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: u64,
    pub name: String,
    pub kind: Kind,
    pub state: State,
    /// Why it is still queued.
    pub waiting: Option<String>,
    /// Its budget on each device.
    pub memory_bytes: u64,
    /// Where it runs or ran.
    pub devices: Vec<String>,
    pub submitted_at: f64,
    /// Of its last start.
    pub started_at: Option<f64>,
    pub finished_at: Option<f64>,
    /// More than one if the server was restarted under it.
    pub starts: u64,
    /// That of `fthost run` or `fthost train`.
    pub exit_code: Option<u8>,
    /// None if a guest ended by itself, whatever its exit code.
    pub error: Option<Problem>,
    pub activity: Activity,
    pub disk_bytes: u64,
}

// One page of a tenant's jobs.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Jobs {
    /// The newest first.
    pub jobs: Vec<Job>,
}

// One of a job's logs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// JSON Lines, each with `run`, `step` and the logged figures, such as `loss` or `eval_loss`.
    Curves,
}

impl Stream {
    /// Returns the log's name in routes, which is also the name of its file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::Curves => "curves",
        }
    }
}

// A file or a folder in a listing.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub name: String,
    /// None for a folder.
    pub bytes: Option<u64>,
}

// The contents of a folder.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Listing {
    /// By name. A file lists itself.
    pub entries: Vec<Entry>,
    /// Whether there are more than one answer holds.
    pub truncated: bool,
}

// A tenant's quotas, which the operator sets with `fthost tenant`. The database stores them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Caps {
    /// On each device, for all its running jobs together.
    pub memory_bytes: u64,
    /// In use at once.
    pub devices: u64,
    pub running: u64,
    pub queued: u64,
    /// For each start of a job.
    pub hours: f64,
    /// For its lasting folder, and its jobs' uploads, logs and results.
    pub disk_bytes: u64,
    /// Whether it is shown the others' memory by name, and not only their total.
    pub sees_names: bool,
}

// A tenant with its quotas and its disk usage.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Account {
    pub name: String,
    pub caps: Caps,
    pub disk_bytes: u64,
}

// How many jobs have not ended yet.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub queued: u64,
    pub running: u64,
}

// What one tenant has reserved of a memory pool.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Share {
    /// None for all the others together.
    pub tenant: Option<String>,
    pub bytes: u64,
}

/// What running jobs have reserved of a device, from this time until the next sample's.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub at: f64,
    pub shares: Vec<Share>,
}

// The capacity and the reservations of one memory pool: a device, or the host's memory.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct DeviceStatus {
    /// `host` is no device, but the host's memory for guests, compiling and the workers on cards.
    pub name: String,
    pub description: String,
    pub capacity_bytes: u64,
    pub reserved_bytes: u64,
    /// The most that was reserved at once since the server started.
    pub peak_reserved_bytes: u64,
    /// The last changes, the oldest first.
    pub history: Vec<Sample>,
}

// The response of `/v1/status`.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub now: f64,
    pub account: Account,
    pub own_jobs: Counts,
    pub others_jobs: Counts,
    pub devices: Vec<DeviceStatus>,
    /// The hub models that jobs may name. `owner/*` is all of an owner's.
    pub models: Vec<String>,
    /// The folders that every job may read.
    pub shared_folders: Vec<String>,
}
