//! Frozen copies of the trained tensors, which [`Policy::Snapshot`](fthost_types::Policy::Snapshot) computes with.
//!
//! A snapshot is a file with the bytes of the flat buffer of values. It takes no memory of the device until a call
//! reads it into the second flat buffer, for which every plan of a workload that samples has room.

use std::fs::File;
use std::io::{self, Write};

use fthost_backend::Error;

use super::Engine;

impl Engine<'_> {
    /// Streams the trained tensors out of the arena into the empty `file`, which then is a snapshot.
    /// The inner error is the file's, and the outer one is the device's.
    pub fn write_snapshot(&mut self, mut file: &File) -> fthost_backend::Result<io::Result<()>> {
        match self.device.download(self.state.params.values, &mut |piece| file.write_all(piece)) {
            Err(Error::Transfer(cause)) => Ok(Err(cause)),
            other => other.map(Ok),
        }
    }

    /// The snapshots, in the order of the indices by which policies name them.
    pub fn snapshots(&mut self) -> &mut Vec<File> {
        &mut self.state.snapshots
    }
}
