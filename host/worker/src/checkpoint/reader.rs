//! Opens a checkpoint, and loads it into an engine.

use fthost_engine::{Engine, SavedOptimizer};
use fthost_files::Folder;
use fthost_model::{SavedAdapter, TensorFiles};
use fthost_types::Result;

use super::writer::OPTIMIZER_FILE;

/// A checkpoint whose files are open, so that it can be loaded whatever happens to its folder.
pub struct OpenCheckpoint {
    pub adapter: SavedAdapter,
    optimizer: Option<SavedOptimizer>,
}

impl OpenCheckpoint {
    /// The optimizer's state is opened only if the manifest gives its `optimizer_steps`.
    pub fn open(folder: &Folder, optimizer_steps: Option<u64>) -> Result<Self> {
        let adapter = SavedAdapter::open(folder)?;
        let mut optimizer = None;
        if let Some(steps) = optimizer_steps {
            optimizer = Some(SavedOptimizer { moments: TensorFiles::of_file(folder.open(OPTIMIZER_FILE)?)?, steps });
        }
        Ok(Self { adapter, optimizer })
    }

    pub fn load_into(&self, engine: &mut Engine) -> Result<()> {
        engine.load(&self.adapter.tensors, self.optimizer.as_ref())
    }
}
