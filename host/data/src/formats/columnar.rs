//! Parquet, and Arrow's stream and file formats.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_json::writer::{LineDelimited, WriterBuilder};
use fthost_protocol::{Bytes, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::ColumnChunkMetaData;

use super::{Rows, too_long, unreadable};
use crate::{MAX_ROW, bad_dataset};

/// Writers end a page once it has 1 MiB, but look only after so many values.
const PAGE_VALUES: u64 = 1024;
const ROWS_AT_ONCE: usize = 4;
const FILE_MARK: &[u8; 8] = b"ARROW1\0\0";

fn damaged(cause: impl std::fmt::Display) -> fthost_protocol::Error {
    bad_dataset(format!("is damaged, cut short or in another format: {cause}"))
}

fn push_all(batches: impl Iterator<Item = Result<RecordBatch, impl std::fmt::Display>>, rows: &mut Rows) -> Result<()> {
    for batch in batches {
        let batch = batch.map_err(damaged)?;
        for index in 0..batch.num_rows() {
            let mut writer = WriterBuilder::new().build::<_, LineDelimited>(Vec::new());
            writer.write(&batch.slice(index, 1)).map_err(unreadable)?;
            let json = writer.into_inner();
            if Bytes::from(json.len()) > MAX_ROW {
                return Err(too_long());
            } else if !rows.push(str::from_utf8(&json).map_err(unreadable)?.trim_end())? {
                return Ok(());
            }
        }
    }
    Ok(())
}

pub fn parquet(file: File, rows: &mut Rows) -> Result<()> {
    let reader =
        ParquetRecordBatchReaderBuilder::try_new(file).and_then(|all| all.with_batch_size(ROWS_AT_ONCE).build());
    push_all(reader.map_err(damaged)?, rows)
}

/// For each column: a dictionary and a page, each both packed and not, of values twice as long as the mean.
pub fn parquet_block(file: File) -> Option<Bytes> {
    let column = |chunk: &ColumnChunkMetaData| {
        let (size, values) = (chunk.uncompressed_size().unsigned_abs(), chunk.num_values().unsigned_abs());
        Bytes(size.min((size / values.max(1)).saturating_mul(2 * PAGE_VALUES).max(1 << 20)).saturating_mul(4))
    };
    let reader = ParquetRecordBatchReaderBuilder::try_new(file).ok()?;
    reader.metadata().row_groups().iter().map(|group| group.columns().iter().map(column).sum()).max()
}

fn has_file_mark(file: &File) -> bool {
    let mut start = [0; 8];
    file.read_exact_at(&mut start, 0).is_ok() && &start == FILE_MARK
}

pub fn arrow(file: File, rows: &mut Rows) -> Result<()> {
    let len = file.metadata().map_err(unreadable)?.len();
    if messages(&file).any(|(end, _)| end > len) {
        return Err(damaged("a batch ends past the end of the file"));
    }
    match has_file_mark(&file) {
        true => push_all(FileReader::try_new(BufReader::new(file), None).map_err(damaged)?, rows),
        false => push_all(StreamReader::try_new(BufReader::new(file), None).map_err(damaged)?, rows),
    }
}

/// Where each ends, and about its size once it is unpacked.
fn messages(file: &File) -> impl Iterator<Item = (u64, Bytes)> {
    let mut at = if has_file_mark(file) { FILE_MARK.len() as u64 } else { 0 };
    std::iter::from_fn(move || {
        let mut lead = [[0; 4]; 2];
        file.read_exact_at(lead.as_flattened_mut(), at).ok().filter(|()| lead[0] == [0xff; 4])?;
        let mut header = vec![0; u32::from_le_bytes(lead[1]).min(1 << 20) as usize];
        file.read_exact_at(&mut header, at + 8).ok()?;
        let message = arrow_ipc::root_as_message(&header).ok()?;
        let (start, body) = (at + 8 + header.len() as u64, message.bodyLength().unsigned_abs());
        at = start.saturating_add(body);
        // A packed buffer begins with its full length.
        let unpacked = |buffer: &arrow_ipc::Buffer| {
            let mut len = [0; 8];
            let read = file.read_exact_at(&mut len, start.saturating_add(buffer.offset().unsigned_abs()));
            Bytes(if read.is_ok() && buffer.length() > 0 { i64::from_le_bytes(len).max(0).unsigned_abs() } else { 0 })
        };
        let packed = message.header_as_record_batch().filter(|batch| batch.compression().is_some());
        Some((at, Bytes(body) + packed.and_then(|batch| batch.buffers()).into_iter().flatten().map(unpacked).sum()))
    })
}

pub fn arrow_block(file: &File) -> Option<Bytes> {
    let len = file.metadata().ok()?.len();
    messages(file).filter(|(end, _)| *end <= len).map(|(_, size)| size).max()
}
