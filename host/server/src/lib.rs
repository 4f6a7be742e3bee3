//! The shared server: tenants, their files, the queue, and the HTTP API with its page.
//!
//! Each job is a process of its own, so this crate runs no guest, parses no model and touches no tensor.

pub mod api;
pub mod archive;
pub mod bodies;
mod capacity;
pub mod disk;
mod dispatcher;
mod grants;
mod health;
mod http;
mod layout;
pub mod limits;
mod process;
mod runner;
mod scheduler_policy;
mod scheduler_state;
mod store;
mod submission;
mod tenant_files;
pub mod ticket;
mod transfer;

use std::collections::HashMap;
use std::fs::File;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_broker::Device;
use fthost_types::{Bytes, Error, Grant, Reason, Result};
pub use http::Security;
pub use layout::Layout;
pub use store::{Store, Tenant, TenantId};
use tokio::sync::Notify;

use crate::scheduler_policy::Machine;
use crate::scheduler_state::SchedulerState;

pub struct Options {
    pub state: PathBuf,
    pub listen: SocketAddr,
    pub security: Security,
    pub devices: Vec<Device>,
    /// The capacity of each device. By default it is what is free now.
    pub memory: Option<Bytes>,
    /// For jobs' processes with their guests, and for the workers on cards.
    pub host_memory: Option<Bytes>,
    pub hub_models: Vec<String>,
    pub shared_folders: Vec<Grant>,
    /// The most for each run.
    pub threads: Option<NonZeroUsize>,
    /// The most for each guest.
    pub guest_memory: Bytes,
    pub compile_seconds: u64,
    pub log_limit: Bytes,
}

struct App {
    options: Options,
    layout: Layout,
    store: Store,
    machine: Machine,
    /// Taken before the store's lock, never after it.
    scheduler: Mutex<SchedulerState>,
    /// Wakes the dispatcher.
    changed: Notify,
    task_locks: Mutex<HashMap<(TenantId, SlowTask), TaskLock>>,
}

type TaskLock = Arc<Mutex<()>>;

/// Slow work, of which each tenant has one under way at a time, and so holds up only itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SlowTask {
    Planning,
    Measuring,
}

impl App {
    fn scheduler(&self) -> MutexGuard<'_, SchedulerState> {
        self.scheduler.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn one_at_a_time<T>(&self, tenant: TenantId, task: SlowTask, work: impl FnOnce() -> T) -> T {
        let lock = Arc::clone(
            self.task_locks.lock().unwrap_or_else(PoisonError::into_inner).entry((tenant, task)).or_default(),
        );
        let _held = lock.lock().unwrap_or_else(PoisonError::into_inner);
        work()
    }

    /// For all that waits for the disk or a lock. It runs to its end even if the caller gives up.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = Arc::clone(self);
        let done = tokio::task::spawn_blocking(move || work(&app)).await;
        done.map_err(|cause| Error::failed(Reason::Internal, format!("the server met a fault: {cause}")))?
    }
}

/// A server that has its state and its port, and has taken stock of the jobs of the one before it.
pub struct Server {
    app: Arc<App>,
    listener: http::Listener,
    _lock: File,
}

impl Server {
    pub async fn open(options: Options) -> Result<Self> {
        let listener = http::Listener::bind(options.listen, &options.security).await?;
        let layout = Layout::create(&options.state)?;
        let io_error = |cause| Error::io(options.state.display(), &cause);
        let lock = File::create(layout.lock()).map_err(io_error)?;
        if lock.try_lock().is_err() {
            return Err(Error::invalid(
                Reason::StateInUse,
                format!("{}: another server is using it", options.state.display()),
            ));
        }
        disk::empty(&layout.staging()).map_err(io_error)?;
        grants::check_shared(&options.shared_folders, &layout)?;

        let store = Store::open(&layout.database())?;
        // An earlier server's jobs end when it does, but until they have, their memory is not free to be measured.
        let orphans = runner::wait_for_orphaned_jobs(&store, &layout).await?;
        let machine = capacity::probe(&options)?;
        let scheduler = Mutex::new(SchedulerState::new(&machine));
        let task_locks = Mutex::default();
        let app = Arc::new(App { options, layout, store, machine, scheduler, changed: Notify::new(), task_locks });
        app.blocking(move |app| {
            orphans
                .iter()
                .try_for_each(|job| runner::measure_and_finish(app, job, runner::StopCause::ServerStopped, None))?;
            app.store.tenants()?.iter().try_for_each(|tenant| tenant_files::measure(app, tenant.id))
        })
        .await?;
        Ok(Self { app, listener, _lock: lock })
    }

    pub fn url(&self) -> &str {
        &self.listener.url
    }

    /// Serves until `stop`. Running jobs then save and end, and the API answers until they have.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let stopped = async {
            stop.await;
            tracing::info!("stopping");
            self.app.scheduler().stopping = true;
            self.app.changed.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            () = self.listener.serve(http::router(&self.app)) => {}
            () = dispatcher::until_stopped(&self.app) => {}
            () = stopped => {}
        }
    }
}

fn bad_request(message: impl Into<String>) -> Error {
    Error::invalid(Reason::BadRequest, message)
}
