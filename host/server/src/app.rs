//! The state that the HTTP handlers, the dispatcher and the job runners share, and the locks that guard it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_types::{Error, Reason, Result};
use tokio::sync::Notify;

use crate::ids::TenantId;
use crate::layout::Layout;
use crate::options::Options;
use crate::scheduler_policy::Machine;
use crate::scheduler_state::SchedulerState;
use crate::store::Store;

pub struct App {
    pub options: Options,
    pub layout: Layout,
    pub store: Store,
    pub machine: Machine,
    /// Lock order: this lock is taken before the store's lock, and never after it.
    scheduler: Mutex<SchedulerState>,
    /// Makes the dispatcher run now, instead of at its next poll.
    pub wake_dispatcher: Notify,
    task_locks: Mutex<HashMap<(TenantId, SlowTask), TaskLock>>,
}

type TaskLock = Arc<Mutex<()>>;

/// A kind of slow work. A tenant runs one task of each kind at a time, so it delays only itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SlowTask {
    /// Checking that a submitted config is valid and fits its memory budget.
    PlanConfig,
    /// Measuring the disk usage of the tenant's lasting folder.
    MeasureFiles,
}

impl App {
    pub fn new(options: Options, layout: Layout, store: Store, machine: Machine) -> Self {
        let scheduler = Mutex::new(SchedulerState::new(&machine));
        Self {
            options,
            layout,
            store,
            machine,
            scheduler,
            wake_dispatcher: Notify::new(),
            task_locks: Mutex::default(),
        }
    }

    /// Locks the scheduler's state.
    pub fn scheduler(&self) -> MutexGuard<'_, SchedulerState> {
        self.scheduler.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` once no other task of this kind is running for `tenant`.
    pub fn one_at_a_time<T>(&self, tenant: TenantId, task: SlowTask, work: impl FnOnce() -> T) -> T {
        let lock = self.task_lock(tenant, task);
        let _guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    fn task_lock(&self, tenant: TenantId, task: SlowTask) -> TaskLock {
        let mut locks = self.task_locks.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(locks.entry((tenant, task)).or_default())
    }

    /// Runs `work` on a thread that may block. Async code uses it for anything that waits for the disk or for a lock.
    ///
    /// The work runs to completion even if the returned future is dropped.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = Arc::clone(self);
        let joined = tokio::task::spawn_blocking(move || work(&app)).await;
        joined.map_err(|cause| Error::failed(Reason::Internal, format!("the server met a fault: {cause}")))?
    }
}
