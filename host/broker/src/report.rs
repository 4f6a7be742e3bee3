//! The report of a finished run.
//!
//! Field names here are JSON keys that users' programs read: add to them, but rename none.

use std::io::{BufReader, Seek, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_protocol::{DeviceReport, Outcome};
use fthost_types::{Error, Result};
use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};
use serde_json::json;
use serde_json::value::RawValue;
use tempfile::SpooledTempFile;

/// A history of up to this many bytes stays in memory, and needs no file descriptor.
const HISTORY_IN_MEMORY: usize = 64 << 10;

/// The report of a finished run. The planned and peak bytes in `outcome` are the largest of any of its devices.
///
/// Serialize it straight to text. A `serde_json::Value` of a long run's histories takes about 1 KiB for each entry.
#[derive(Clone, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The devices' names, as a comma list.
    pub device: String,
    pub devices: Vec<DeviceReport>,
    /// The last checkpoint that the run saved or resumed from.
    pub checkpoint: Option<String>,
    pub log_history: History,
    pub eval_history: History,
    pub notices: Vec<String>,
}

/// Log entries, which serialize as a list. They grow in an unlinked file, so a long run costs the host no memory.
/// Clones share the entries.
#[derive(Clone)]
pub struct History(Arc<Mutex<SpooledTempFile>>);

impl Default for History {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(SpooledTempFile::new(HISTORY_IN_MEMORY))))
    }
}

impl History {
    /// Locks the file. It has a line of JSON for each entry, and between uses its position is at its end.
    fn file(&self) -> MutexGuard<'_, SpooledTempFile> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn push(&self, entry: impl Serialize) -> Result<()> {
        self.file().write_all(format!("{}\n", json!(entry)).as_bytes()).map_err(|cause| {
            Error::io(format_args!("the run's log in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
        })
    }
}

impl Serialize for History {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut file = self.file();
        file.rewind().map_err(S::Error::custom)?;
        let mut list = serializer.serialize_seq(None)?;
        for entry in serde_json::Deserializer::from_reader(BufReader::new(&mut *file)).into_iter::<Box<RawValue>>() {
            list.serialize_element(&entry.map_err(S::Error::custom)?)?;
        }
        list.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_gives_every_entry_each_time_from_memory_and_from_its_file() {
        for count in [0, 3, 10_000] {
            let history = History::default();
            let entries: Vec<_> =
                (0..count).map(|step| json!({ "step": step, "loss": 1.0 / (step + 3) as f64 })).collect();
            for entry in &entries {
                history.push(entry).unwrap();
            }
            assert_eq!(history.file().is_rolled(), count == 10_000);
            for _ in 0..2 {
                assert_eq!(serde_json::to_string(&history).unwrap(), json!(entries).to_string());
            }
        }
    }
}
