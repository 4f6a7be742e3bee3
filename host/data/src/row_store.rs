//! Keeps the JSON of one split's rows in unlinked files, so that a row can be read and encoded again by its number.

use fthost_config::DataSettings;
use fthost_types::Result;

use crate::bad_dataset;
use crate::column_mapping::{ColumnMapping, RowContent};
use crate::disk_strings::{DiskStrings, Span};
use crate::disk_vec::DiskVec;
use crate::record::Record;

pub struct RowStore {
    texts: DiskStrings,
    /// An entry is `[start, len, dataset]`: the [`Span`] of the row's JSON, which is empty if the row was dropped, and
    /// the index of its dataset.
    index: DiskVec<3>,
}

/// A row that was kept when its dataset was read.
pub struct StoredRow {
    pub json: String,
    dataset: usize,
}

impl RowStore {
    pub fn new() -> Result<Self> {
        Ok(Self { texts: DiskStrings::new()?, index: DiskVec::new()? })
    }

    /// Appends a row, which has no `json` if it was dropped.
    pub fn push(&mut self, json: Option<&str>, dataset: usize) -> Result<()> {
        let span = self.texts.push(json.unwrap_or_default())?;
        self.index.push([span.start, span.len, dataset as u64])
    }

    /// Returns the bytes of a row's JSON, which are none if the row was dropped.
    pub fn json_len(&self, row: u64) -> Result<u64> {
        self.index.get(row).map(|[_, len, _]| len)
    }

    pub fn get(&self, row: u64) -> Result<StoredRow> {
        let [start, len, dataset] = self.index.get(row)?;
        Ok(StoredRow { json: self.texts.get(Span { start, len })?, dataset: dataset as usize })
    }
}

impl StoredRow {
    /// Reads the row again. `mappings` has the column mapping of each dataset.
    pub fn content(&self, mappings: &[ColumnMapping], settings: &DataSettings) -> Result<RowContent> {
        let content = mappings[self.dataset].read(&Record::parse(&self.json)?, settings)?;
        content.map_err(|dropped| bad_dataset(dropped.reason))
    }
}
