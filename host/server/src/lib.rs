//! The shared server: tenants, their files, the queue, and the HTTP API with its page.
//!
//! Each job is a process of its own, so this crate runs no guest, parses no model and touches no tensor.

pub mod api;
pub mod archive;
mod board;
pub mod bodies;
pub mod disk;
mod dispatch;
mod grants;
mod health;
mod http;
mod intake;
mod layout;
pub mod limits;
mod machine;
mod process;
mod queue;
mod runner;
mod shelf;
mod store;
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

use crate::board::Board;
use crate::queue::Machine;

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
    board: Mutex<Board>,
    /// Wakes the dispatcher.
    changed: Notify,
    turns: Mutex<HashMap<(TenantId, Chore), Turn>>,
}

type Turn = Arc<Mutex<()>>;

/// Slow work, of which each tenant has one under way at a time, and so holds up only itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Chore {
    Planning,
    Measuring,
}

impl App {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn in_turn<T>(&self, tenant: TenantId, chore: Chore, work: impl FnOnce() -> T) -> T {
        let turn =
            Arc::clone(self.turns.lock().unwrap_or_else(PoisonError::into_inner).entry((tenant, chore)).or_default());
        let _held = turn.lock().unwrap_or_else(PoisonError::into_inner);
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
        let located = |cause| Error::io(options.state.display(), &cause);
        let lock = File::create(layout.lock()).map_err(located)?;
        if lock.try_lock().is_err() {
            return Err(Error::invalid(
                Reason::StateInUse,
                format!("{}: another server is using it", options.state.display()),
            ));
        }
        disk::empty(&layout.staging()).map_err(located)?;
        grants::check_shared(&options.shared_folders, &layout)?;

        let store = Store::open(&layout.database())?;
        // An earlier server's jobs end when it does, but until they have, their memory is not free to be measured.
        let survivors = runner::outlast_earlier_jobs(&store, &layout).await?;
        let machine = machine::survey(&options)?;
        let board = Mutex::new(Board::new(&machine));
        let turns = Mutex::default();
        let app = Arc::new(App { options, layout, store, machine, board, changed: Notify::new(), turns });
        app.blocking(move |app| {
            survivors.iter().try_for_each(|job| runner::settle(app, job, runner::Cause::ServerStopped, None))?;
            app.store.tenants()?.iter().try_for_each(|tenant| shelf::measure(app, tenant.id))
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
            self.app.board().stopping = true;
            self.app.changed.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            () = self.listener.serve(http::router(&self.app)) => {}
            () = dispatch::until_stopped(&self.app) => {}
            () = stopped => {}
        }
    }
}

fn bad_request(message: impl Into<String>) -> Error {
    Error::invalid(Reason::BadRequest, message)
}
