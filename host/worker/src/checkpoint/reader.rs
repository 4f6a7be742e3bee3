//! Opens a checkpoint, and loads it into an engine.

use fthost_engine::{Engine, SavedOptimizer};
use fthost_files::Folder;
use fthost_model::{SavedAdapter, TensorFiles, VALUE_HEAD_WEIGHTS};
use fthost_types::{Error, Result};

use super::writer::OPTIMIZER_FILE;

/// A checkpoint whose files are open, so that it can be loaded whatever happens to its folder.
pub struct OpenCheckpoint {
    pub adapter: SavedAdapter,
    /// Only a reward model has a value head, so a failure to open one is reported only to an engine that needs it.
    value_head: Result<TensorFiles>,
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
        let value_head = folder.open(VALUE_HEAD_WEIGHTS).and_then(TensorFiles::of_file);
        Ok(Self { adapter, value_head, optimizer })
    }

    pub fn load_into(&self, engine: &mut Engine) -> Result<()> {
        self.with_value_head(engine, |engine| engine.load(&self.adapter.tensors, self.optimizer.as_ref()))
    }

    /// Loads the trained tensors, and leaves the optimizer's state as it is.
    pub fn load_params_into(&self, engine: &mut Engine) -> Result<()> {
        self.with_value_head(engine, |engine| engine.load_params(&self.adapter.tensors))
    }

    /// Runs `load_adapter`, and then loads the value head if the engine has one. If either is faulty, nothing changes.
    fn with_value_head(&self, engine: &mut Engine, load_adapter: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        if !engine.has_value_head() {
            return load_adapter(engine);
        }
        let value_head = self.value_head.as_ref().map_err(Error::clone)?;
        engine.check_value_head(value_head)?;
        load_adapter(engine)?;
        engine.load_value_head(value_head)
    }
}
