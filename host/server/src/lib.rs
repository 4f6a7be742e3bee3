//! The shared server: tenants, their files, the job scheduler, and the HTTP API with its web page.
//!
//! Each job is a process of its own, so this crate runs no guest, parses no model and touches no tensor.
//!
//! A job passes through these modules in order:
//!
//! 1. `http` authenticates the request, and `submission` validates the job and stores it in the queue.
//! 2. `dispatcher` asks `scheduler_policy` which job starts next, and reserves its memory in `scheduler_state`.
//! 3. `runner` starts the job's process and supervises it.
//! 4. `outcome` records how the job ended, and releases its memory.

pub mod api;
mod app;
pub mod archive;
pub mod bodies;
mod capacity;
pub mod disk;
mod dispatcher;
mod grants;
mod health;
mod http;
mod ids;
pub mod job_protocol;
mod job_spec;
mod layout;
pub mod limits;
mod options;
mod outcome;
mod process;
mod runner;
mod scheduler_policy;
mod scheduler_state;
mod stop_cause;
mod store;
mod submission;
mod tenant_files;
mod transfer;

use std::fs::File;
use std::sync::Arc;

use fthost_types::{Error, Reason, Result};
pub use ids::TenantId;
pub use layout::Layout;
pub use options::{Options, Security};
pub use store::{Store, Tenant};

use crate::api::State;
use crate::app::App;
use crate::stop_cause::StopCause;
use crate::store::ActiveJob;

/// A server that has locked its state folder, bound its port, and recovered the jobs of the previous server.
pub struct Server {
    app: Arc<App>,
    listener: http::Listener,
    /// The lock that keeps a second server out of the state folder.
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
        disk::remove_contents(&layout.staging()).map_err(io_error)?;
        grants::check_shared_folders(&options.shared_folders, &layout)?;

        let store = Store::open(&layout.database())?;
        // The previous server's jobs exit when it does. Until they have, free memory would be measured too low.
        let orphans = wait_for_orphaned_jobs(&store, &layout).await?;
        let machine = capacity::probe(&options)?;
        let app = Arc::new(App::new(options, layout, store, machine));
        app.blocking(move |app| recover(app, &orphans)).await?;
        Ok(Self { app, listener, _lock: lock })
    }

    /// Returns the URL that clients connect to, with the port that was actually bound.
    pub fn url(&self) -> &str {
        &self.listener.url
    }

    /// Serves until `stop` completes. Running jobs then save a checkpoint and exit, and the API answers until they
    /// have.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let begin_shutdown = async {
            stop.await;
            tracing::info!("stopping");
            self.app.scheduler().stopping = true;
            self.app.wake_dispatcher.notify_one();
            // The dispatcher decides when the shutdown is complete.
            std::future::pending().await
        };
        tokio::select! {
            () = self.listener.serve(http::router(&self.app)) => {}
            () = dispatcher::run_until_stopped(&self.app) => {}
            () = begin_shutdown => {}
        }
    }
}

/// Returns the jobs that were running when the previous server ended, once all their processes are gone.
async fn wait_for_orphaned_jobs(store: &Store, layout: &Layout) -> Result<Vec<ActiveJob>> {
    let mut orphans = store.active_jobs()?;
    orphans.retain(|job| job.state == State::Running);
    for job in &orphans {
        tracing::info!(job = job.id.0, "waiting for the last server's processes to end");
        process::wait_until_gone(&layout.job(job.tenant, job.id).private).await;
    }
    Ok(orphans)
}

/// Brings the database up to date after a restart: finishes or requeues `orphans`, and measures each tenant's files.
fn recover(app: &App, orphans: &[ActiveJob]) -> Result<()> {
    for job in orphans {
        outcome::measure_and_finish(app, job, StopCause::ServerStopped, None)?;
    }
    for tenant in app.store.tenants()? {
        tenant_files::update_disk_usage(app, tenant.id)?;
    }
    Ok(())
}
