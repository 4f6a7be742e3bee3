//! Finds and downloads the models, adapters and datasets that a config names on the Hugging Face hub.
//!
//! The worker reads the cache that Python's `huggingface_hub` also uses, and starts a download process only for files
//! that are missing or damaged there. So a cached model starts at once, and never changes between two runs.
//!
//! - `model`, `dataset`, `snapshot` and `request` run in the worker, and never use the network.
//! - `download`, `transfer` and `client` run in the download process.
//!
//! Grants do not cover the cache. It is reached only by a repository's name, which a server's allow-list must cover.
//!
//! This crate knows nothing of devices, plans or training. It reports to the user only through a [`Reporter`].

mod cache;
mod checksum;
mod client;
mod dataset;
mod download;
mod environment;
mod model;
mod progress;
mod repo;
mod reporter;
mod request;
mod snapshot;
mod split_manifest;
mod transfer;

pub use dataset::{cached_dataset, find_dataset};
pub use download::serve as serve_download;
pub use model::{ModelSource, find_adapter};
pub use reporter::Reporter;
