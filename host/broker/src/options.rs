//! What a broker is given when it is created.

use std::num::NonZeroUsize;
use std::sync::Arc;

use fthost_protocol::BackendKind;
use fthost_types::{Bytes, Grants};

use crate::device::Device;
use crate::observer::Observer;
use crate::slurm::Slurm;

/// The devices, budgets and permissions of one experiment.
pub struct Options {
    /// The devices that the experiment may use. There must be at least one.
    pub devices: Vec<Device>,
    /// The world_size of a run whose config names no device. Such a run takes the first of `devices`.
    pub default_world_size: usize,
    /// If this is set, Slurm starts the workers, and `devices` only stand for the ones that Slurm will find.
    pub slurm: Option<Slurm>,
    /// The experiment's budget on each device. By default it is what is free now.
    pub memory: Option<Bytes>,
    /// The experiment's budget for the host memory that workers on GPUs take. By default it is what is free now.
    pub host_memory: Option<Bytes>,
    /// The folders that runs may read and write.
    pub grants: Grants,
    /// The hub models that configs may name. `None` allows all.
    pub hub_models: Option<Vec<String>>,
    pub backend: BackendKind,
    /// The number of threads of each worker. By default, a run's workers divide the processors among them.
    pub threads: Option<NonZeroUsize>,
    pub observer: Arc<dyn Observer>,
}
