//! Models, adapters and datasets that are named on the Hugging Face hub.
//!
//! The worker reads the cache that Python's `huggingface_hub` also uses, and starts a download process only for
//! files that the cache lacks or holds damaged. So a cached model starts at once, and never changes between two runs.
//! The cache is under no grant. It is reached only by a repository's name, which a server's allow-list must cover.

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
