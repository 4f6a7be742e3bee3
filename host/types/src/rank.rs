//! A worker's position in a data parallel run.

use serde::{Deserialize, Serialize};

/// A worker's position among the data parallel workers of its run, of which there is one for each device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    /// The worker's index, from 0 to `world_size - 1`. Rank 0 leads the run, and is the only one that writes files.
    pub rank: usize,
    /// The number of workers in the run.
    pub world_size: usize,
}
