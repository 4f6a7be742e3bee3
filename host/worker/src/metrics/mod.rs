//! Logging metrics, and the files that are made from them.

mod history;
mod logger;
mod plot;
mod summary;
mod tensorboard;

pub use self::history::{HISTORY_FILE, History, HistoryEntry};
pub use self::logger::{LogFormat, MAX_PLOTS, MetricsLogger, MetricsRecord};
pub use self::summary::{Results, remove_stale_plots};
