//! What a run leaves in its `output_dir`.

pub mod checkpoints;
pub mod journal;
pub mod manifest;
pub mod plot;
pub mod results;
pub mod tensorboard;
pub mod tokenizer;
pub mod trained_with;
