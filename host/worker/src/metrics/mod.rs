//! Logging metrics, and the files that are made from them.

mod history;
mod logger;
mod plot;
mod similarity;
mod summary;
mod tensorboard;

pub use self::history::{HISTORY_FILE, History, HistoryEntry};
pub use self::logger::{LogFormat, MAX_PLOTS, MetricsLogger, MetricsRecord};
pub use self::similarity::{SIMILARITY_METRICS, scoring_bytes, similarity_scores};
pub use self::summary::{PREDICTIONS_FILE, Results, remove_stale_plots};
