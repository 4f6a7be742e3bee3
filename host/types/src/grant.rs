//! The folders that an experiment may read or write. `fthost-files` enforces these grants.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What a grant allows. `Write` includes `Read`, and compares as the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
}

/// One folder that an experiment may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The path under which the guest, and the guest's configs, find the folder.
    pub guest_path: String,
    /// A second, absolute path under which the guest finds the folder. On a user's own machine it equals `host_path`,
    /// and in a server's job it is under `/job`.
    pub full_path: PathBuf,
    /// The folder's canonical path on the host.
    pub host_path: PathBuf,
    /// Whether the folder may be written, or only read.
    pub access: Access,
    /// The folder's device number and inode at the time of the grant.
    ///
    /// They are checked at each use, because a guest that may write the folder's parent could otherwise swap the folder
    /// for a link to anywhere. The device number is `None` for a worker on another machine, which numbers its devices
    /// differently.
    pub identity: (Option<u64>, u64),
}

/// The part of the file system that a run may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Grants {
    /// Any path that the user may open. This is for the user's own command, which runs no guest.
    Everything,
    /// Only paths inside these folders.
    Only(Vec<Grant>),
}
