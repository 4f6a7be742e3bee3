//! Saving and loading checkpoints. Runs and guests' trainers share this code, so either can load what the other saved.
//!
//! A checkpoint is a folder with the adapter in PEFT's format, the tokenizer, `fthost.json`, and usually the optimizer's
//! state. A run's result is the same without the optimizer's state.

mod frozen_adapters;
mod manager;
mod reader;
mod tokenizer_files;
mod writer;

pub use self::frozen_adapters::check_frozen_adapters_stay;
pub use self::manager::{CheckpointEntry, CheckpointManager, checkpoint_name, checkpoint_step};
pub use self::reader::OpenCheckpoint;
pub use self::tokenizer_files::TokenizerFiles;
pub use self::writer::CheckpointWriter;
