//! Finds the memory that reading a row group takes, from the headers of its pages and without decompressing any.
//!
//! Each column holds its dictionary and two data pages: the next page is decompressed before the last one is freed.
//! Strings are read as views into those pages, so they are not copied.

use fthost_files::InputFile;
use fthost_types::{Bytes, Result};
use parquet::basic::{Compression, Type};
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};

use super::footer::{ColumnChunk, RowGroup};
use super::thrift_compact::{Decoder, decode_range};
use crate::formats::damaged;

/// Decoding more rows at once than this is no faster.
const MAX_BATCH_ROWS: u64 = 64;
/// Values wider than this are decoded one row at a time.
const MAX_BATCHED_WIDTH: u64 = 256;
/// The size of a string view, which is as wide as any number but the widest decimal.
const VIEW_BYTES: u64 = 16;
/// What a column takes besides its pages: its part of the schema, its decoders, and a batch of its values.
const BYTES_PER_COLUMN: Bytes = Bytes(32 << 10);
const ZSTD_CONTEXT: Bytes = Bytes(160 << 10);
const MAX_BROTLI_WINDOW: Bytes = Bytes::mib(16);

// Values of the `Encoding` enum.
const DELTA_LENGTH_BYTE_ARRAY: u64 = 6;
const DELTA_BYTE_ARRAY: u64 = 7;

/// How a row group is read.
pub struct ReadPlan {
    /// The most memory that its columns hold at once.
    pub peak: Bytes,
    /// How many rows can be decoded at once without holding more than two pages of any column.
    pub batch_rows: u64,
}

impl ReadPlan {
    pub fn of(input: &InputFile, schema: &SchemaDescriptor, group: &RowGroup) -> Result<Self> {
        let mut held = Bytes::ZERO;
        let mut scratch = Bytes::ZERO;
        let mut batch_rows = MAX_BATCH_ROWS;
        for (column, chunk) in schema.columns().iter().zip(&group.chunks) {
            let pages = ChunkPages::read(input, chunk)?;
            held = held + fixed_bytes(column, chunk) + pages.dictionary + pages.largest + pages.second_largest;
            // Only one page of all the columns is being decompressed at any time.
            scratch = scratch.max(pages.scratch);
            // A row of a list has any number of values, so no header says how many pages several rows span.
            let is_single = column.max_rep_level() > 0 || value_width(column) > MAX_BATCHED_WIDTH;
            batch_rows = batch_rows.min(if is_single { 1 } else { pages.batch_rows });
        }
        Ok(Self { peak: held + scratch, batch_rows })
    }

    /// Returns an upper bound on the `peak` of a row group, from the footer alone. It is close for small groups.
    pub fn upper_bound(schema: &SchemaDescriptor, group: &RowGroup) -> Bytes {
        let column_bytes = |(column, chunk): (&_, &ColumnChunk)| {
            // A dictionary of empty strings takes five times its size, and decompressing it takes three more.
            let pages =
                Bytes(chunk.uncompressed_bytes.0.saturating_mul(8)) + Bytes(chunk.range.end - chunk.range.start);
            fixed_bytes(column, chunk) + pages + Bytes(chunk.values.saturating_mul(VIEW_BYTES))
        };
        schema.columns().iter().map(AsRef::as_ref).zip(&group.chunks).map(column_bytes).sum()
    }
}

/// Returns the most bytes that one value of a column takes in an Arrow array.
pub fn value_width(column: &ColumnDescriptor) -> u64 {
    match column.physical_type() {
        Type::BYTE_ARRAY => VIEW_BYTES,
        Type::FIXED_LEN_BYTE_ARRAY | Type::INT96 => VIEW_BYTES + column.type_length().max(0) as u64,
        _ => 8,
    }
}

/// Returns the memory that a column takes whatever its pages are.
fn fixed_bytes(column: &ColumnDescriptor, chunk: &ColumnChunk) -> Bytes {
    let context = if matches!(chunk.compression, Compression::ZSTD(_)) { ZSTD_CONTEXT } else { Bytes::ZERO };
    BYTES_PER_COLUMN + context + Bytes(value_width(column))
}

/// The memory that the pages of one column chunk take.
#[derive(Default)]
struct ChunkPages {
    dictionary: Bytes,
    /// The two data pages that take the most.
    largest: Bytes,
    second_largest: Bytes,
    /// The most that decompressing a page takes besides the page itself.
    scratch: Bytes,
    /// The longest batch that spans at most two pages, if each value is a row.
    batch_rows: u64,
}

impl ChunkPages {
    fn read(input: &InputFile, chunk: &ColumnChunk) -> Result<Self> {
        if chunk.range.end > input.len {
            return Err(damaged("a column ends past the end of the file"));
        }
        let mut pages = Self { batch_rows: MAX_BATCH_ROWS, ..Self::default() };
        let mut start = chunk.range.start;
        while start < chunk.range.end {
            let (header, body_start) = decode_range(&input.file, start..chunk.range.end, PageHeader::read)?;
            start = body_start + header.compressed.0;
            if start > chunk.range.end {
                return Err(damaged("a page ends past the end of its column"));
            }
            pages.add(&header, chunk.compression, start == chunk.range.end);
        }
        Ok(pages)
    }

    fn add(&mut self, header: &PageHeader, compression: Compression, is_last: bool) {
        let page = header.uncompressed;
        self.scratch = self.scratch.max(match compression {
            Compression::UNCOMPRESSED => header.compressed - page,
            // The parquet crate gives Brotli an input buffer as large as the page.
            Compression::BROTLI(_) => header.compressed + page + (page + page).min(MAX_BROTLI_WINDOW),
            _ => header.compressed,
        });
        let per_value = |bytes: u64| Bytes(header.values.saturating_mul(bytes));
        if header.is_dictionary {
            self.dictionary = self.dictionary + page + per_value(VIEW_BYTES);
            return;
        }
        let held = match header.encoding {
            // The lengths of all the page's values are decoded at once.
            DELTA_LENGTH_BYTE_ARRAY => page + per_value(4),
            // So are the lengths of their prefixes. A value, which can fill the page, is assembled and then copied.
            DELTA_BYTE_ARRAY => page + page + page + per_value(8),
            _ => page,
        };
        self.second_largest = self.second_largest.max(held.min(self.largest));
        self.largest = self.largest.max(held);
        if header.encoding == DELTA_BYTE_ARRAY {
            // Values that share a prefix are together longer than their page.
            self.batch_rows = 1;
        } else if !is_last {
            self.batch_rows = self.batch_rows.min(header.values.max(1));
        }
    }
}

#[derive(Default)]
struct PageHeader {
    is_dictionary: bool,
    compressed: Bytes,
    uncompressed: Bytes,
    /// The number of values, nulls included.
    values: u64,
    encoding: u64,
}

impl PageHeader {
    /// The numbers of the fields are those of `parquet.thrift`.
    fn read(decoder: &mut Decoder) -> Result<Self> {
        let mut header = Self::default();
        decoder.begin_struct()?;
        while let Some(field) = decoder.next_field()? {
            match field.id {
                2 => header.uncompressed = Bytes(decoder.unsigned()?),
                3 => header.compressed = Bytes(decoder.unsigned()?),
                // These are the headers of a data page, of a dictionary, and of a data page of version 2.
                5 => header.read_details(decoder, 2)?,
                7 => {
                    header.is_dictionary = true;
                    header.read_details(decoder, 2)?;
                }
                8 => header.read_details(decoder, 4)?,
                _ => decoder.skip(field.kind)?,
            }
        }
        Ok(header)
    }

    fn read_details(&mut self, decoder: &mut Decoder, encoding_field: i16) -> Result<()> {
        decoder.begin_struct()?;
        while let Some(field) = decoder.next_field()? {
            match field.id {
                1 => self.values = decoder.unsigned()?,
                id if id == encoding_field => self.encoding = decoder.unsigned()?,
                _ => decoder.skip(field.kind)?,
            }
        }
        Ok(())
    }
}
