use serde::{Deserialize, Serialize};

/// A worker's place among those of its run. The first leads, and alone writes files.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub rank: usize,
    pub world_size: usize,
}
