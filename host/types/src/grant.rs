use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
}

/// One folder that an experiment may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The name under which the guest finds it.
    pub guest_path: String,
    /// Its other name, which is absolute. On a user's own machine it is `host_path`.
    pub full_path: PathBuf,
    pub host_path: PathBuf,
    pub access: Access,
    /// Its device and inode when it was granted. A guest that may write its parent
    /// could otherwise swap it for a link to anywhere. Another machine numbers its devices differently, and gets none.
    pub identity: (Option<u64>, u64),
}

/// Where a run's paths may lead.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Grants {
    /// The user's own command, with no guest: whatever the user may open.
    Everything,
    Only(Vec<Grant>),
}
