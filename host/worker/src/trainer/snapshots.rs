//! A trainer's snapshots. Each is an unlinked file, so none outlasts the worker. Every rank has its own copies.

use std::fs::File;

use fthost_backend::Cpu;
use fthost_model::device_error;
use fthost_protocol::Reply;
use fthost_types::{Bytes, Error, Result};

use super::Trainer;
use crate::link::unexpected_message;

#[derive(Default)]
pub(super) struct Snapshots {
    /// The name of each of the engine's snapshots.
    pub names: Vec<String>,
    /// The copy that waits for its name.
    staged: Option<File>,
    /// Whether the user has been told that the files take memory.
    has_warned: bool,
}

impl Trainer<'_> {
    pub(super) fn stage_snapshot(&mut self) -> Result<Reply> {
        let folder = Cpu::offload_folder();
        let file_error = |cause| Error::io(format_args!("a snapshot in {} (set by TMPDIR)", folder.display()), &cause);
        let file = tempfile::tempfile_in(&folder).map_err(file_error)?;
        self.engine.write_snapshot(&file).map_err(device_error)?.map_err(file_error)?;
        if !self.snapshots.has_warned && fthost_files::is_on_tmpfs(&folder) {
            self.snapshots.has_warned = true;
            let size = Bytes(file.metadata().map_err(file_error)?.len());
            let found = format!("{} is a tmpfs, so each snapshot takes {size} of the host's memory", folder.display());
            self.context.worker.outbox().notice(format!("{found}; set TMPDIR to a folder on a disk"));
        }
        self.snapshots.staged = Some(file);
        Ok(Reply::Done)
    }

    pub(super) fn keep_snapshot(&mut self, name: String) -> Result<Reply> {
        let file = self.snapshots.staged.take().ok_or_else(unexpected_message)?;
        if let Some(index) = self.snapshots.names.iter().position(|known| *known == name) {
            self.engine.snapshots()[index] = file;
        } else {
            self.snapshots.names.push(name);
            self.engine.snapshots().push(file);
        }
        Ok(Reply::Info(self.info()))
    }

    pub(super) fn discard_snapshot(&mut self) -> Reply {
        self.snapshots.staged = None;
        Reply::Done
    }

    pub(super) fn drop_snapshot(&mut self, index: usize) -> Reply {
        self.snapshots.names.remove(index);
        self.engine.snapshots().remove(index);
        Reply::Info(self.info())
    }
}
