//! A Parquet file's footer, read one row group at a time.
//!
//! The parquet crate decodes a whole footer at once, which takes memory for every column of every row group. Only the
//! schema is left to it here. The numbers of the fields are those of `parquet.thrift`.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use fthost_files::InputFile;
use fthost_types::{Bytes, Error, Reason, Result};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::basic::Compression;
use parquet::file::metadata::{FooterTail, KeyValue, ParquetMetaDataReader};
use parquet::schema::types::SchemaDescPtr;
use thrift::protocol::TType;

use super::thrift_compact::{Decoder, decode_range};
use crate::formats::{damaged, read_metadata, unreadable};
use crate::record::MAX_COLUMNS;

// The fields of `FileMetaData`.
const SCHEMA: i16 = 2;
const ROW_GROUPS: i16 = 4;
const KEY_VALUE_METADATA: i16 = 5;

/// A column of lists takes three elements of the schema.
const MAX_SCHEMA_ELEMENTS: usize = 4 * MAX_COLUMNS;

pub struct Footer<'a> {
    input: &'a InputFile,
    range: Range<u64>,
    pub schema: SchemaDescPtr,
}

pub struct RowGroup {
    pub rows: u64,
    /// One chunk for each leaf column of the schema.
    pub chunks: Vec<ColumnChunk>,
}

/// The pages of one column in one row group.
pub struct ColumnChunk {
    pub range: Range<u64>,
    pub compression: Compression,
    pub uncompressed_bytes: Bytes,
    pub values: u64,
}

impl<'a> Footer<'a> {
    pub fn open(input: &'a InputFile) -> Result<Self> {
        let mut tail = [0; 8];
        let end = input.len.saturating_sub(tail.len() as u64);
        input.file.read_exact_at(&mut tail, end).map_err(damaged)?;
        let tail = FooterTail::try_new(&tail).map_err(damaged)?;
        if tail.is_encrypted_footer() {
            return Err(encrypted());
        }
        let start = end.checked_sub(tail.metadata_length() as u64).ok_or_else(|| damaged("its footer is too long"))?;
        let ((), schema_end) = decode_range(&input.file, start..end, skip_schema)?;
        let schema = read_metadata(input, start, schema_end - start)?;
        let schema = ParquetMetaDataReader::decode_schema(&schema).map_err(damaged)?;
        Ok(Self { input, range: start..end, schema })
    }

    /// Calls `visit` with each row group that has rows, until it returns false.
    pub fn each_row_group(&self, mut visit: impl FnMut(RowGroup) -> Result<bool>) -> Result<()> {
        self.decode(|decoder| {
            if !decoder.find_field(ROW_GROUPS)? {
                return Err(damaged("its footer lists no row groups"));
            }
            for _ in 0..decoder.begin_list()? {
                let group = read_row_group(decoder, self.schema.num_columns())?;
                if group.rows > 0 && !visit(group)? {
                    break;
                }
            }
            Ok(())
        })
    }

    /// Returns the metadata entry in which Arrow's writers keep the types that Parquet has no name for.
    pub fn arrow_schema_entry(&self) -> Result<Option<KeyValue>> {
        self.decode(|decoder| {
            let entries = if decoder.find_field(KEY_VALUE_METADATA)? { decoder.begin_list()? } else { 0 };
            for _ in 0..entries {
                let mut is_wanted = false;
                decoder.begin_struct()?;
                while let Some(field) = decoder.next_field()? {
                    match field.id {
                        1 => is_wanted = decoder.bytes()? == ARROW_SCHEMA_META_KEY.as_bytes(),
                        2 if is_wanted => {
                            let value = String::from_utf8(decoder.bytes()?).map_err(damaged)?;
                            return Ok(Some(KeyValue::new(ARROW_SCHEMA_META_KEY.to_owned(), value)));
                        }
                        _ => decoder.skip(field.kind)?,
                    }
                }
            }
            Ok(None)
        })
    }

    /// Runs `decode` from the first field of the footer.
    fn decode<T>(&self, decode: impl FnOnce(&mut Decoder) -> Result<T>) -> Result<T> {
        let from_start = |decoder: &mut Decoder| decoder.begin_struct().and_then(|()| decode(decoder));
        decode_range(&self.input.file, self.range.clone(), from_start).map(|(value, _)| value)
    }
}

fn encrypted() -> Error {
    unreadable("it is encrypted; save it again without encryption")
}

fn skip_schema(decoder: &mut Decoder) -> Result<()> {
    decoder.begin_struct()?;
    if !decoder.find_field(SCHEMA)? {
        return Err(damaged("its footer has no schema"));
    }
    let elements = decoder.begin_list()?;
    if elements > MAX_SCHEMA_ELEMENTS {
        let found = format!("its schema has {elements} fields, past the limit of {MAX_SCHEMA_ELEMENTS}");
        return Err(Error::invalid(Reason::TooLarge, format!("{found}; save only the columns that are trained on")));
    }
    (0..elements).try_for_each(|_| decoder.skip(TType::Struct))
}

fn read_row_group(decoder: &mut Decoder, columns: usize) -> Result<RowGroup> {
    let mut rows = None;
    let mut chunks = None;
    decoder.begin_struct()?;
    while let Some(field) = decoder.next_field()? {
        match field.id {
            1 => {
                if decoder.begin_list()? != columns {
                    return Err(damaged("a row group has other columns than the schema"));
                }
                chunks = Some((0..columns).map(|_| read_column_chunk(decoder)).collect::<Result<_>>()?);
            }
            3 => rows = Some(decoder.unsigned()?),
            _ => decoder.skip(field.kind)?,
        }
    }
    let (Some(rows), Some(chunks)) = (rows, chunks) else { return Err(damaged("a row group is incomplete")) };
    Ok(RowGroup { rows, chunks })
}

fn read_column_chunk(decoder: &mut Decoder) -> Result<ColumnChunk> {
    let mut chunk = None;
    decoder.begin_struct()?;
    while let Some(field) = decoder.next_field()? {
        match field.id {
            3 => chunk = Some(read_column_metadata(decoder)?),
            8 => return Err(encrypted()),
            _ => decoder.skip(field.kind)?,
        }
    }
    chunk.ok_or_else(|| damaged("a column has no metadata"))
}

fn read_column_metadata(decoder: &mut Decoder) -> Result<ColumnChunk> {
    let mut compression = Compression::UNCOMPRESSED;
    let mut values = 0;
    let mut uncompressed_bytes = Bytes::ZERO;
    let mut compressed_len = 0;
    let mut data_start = 0;
    let mut dictionary_start = 0;
    decoder.begin_struct()?;
    while let Some(field) = decoder.next_field()? {
        match field.id {
            4 => compression = compression_of(decoder.unsigned()?)?,
            5 => values = decoder.unsigned()?,
            6 => uncompressed_bytes = Bytes(decoder.unsigned()?),
            7 => compressed_len = decoder.unsigned()?,
            9 => data_start = decoder.unsigned()?,
            11 => dictionary_start = decoder.unsigned()?,
            _ => decoder.skip(field.kind)?,
        }
    }
    // Some writers give an offset of zero for a dictionary that is absent.
    let start = if dictionary_start > 0 { dictionary_start } else { data_start };
    Ok(ColumnChunk { range: start..start + compressed_len, compression, uncompressed_bytes, values })
}

fn compression_of(codec: u64) -> Result<Compression> {
    Ok(match codec {
        0 => Compression::UNCOMPRESSED,
        1 => Compression::SNAPPY,
        2 => Compression::GZIP(Default::default()),
        4 => Compression::BROTLI(Default::default()),
        5 => Compression::LZ4,
        6 => Compression::ZSTD(Default::default()),
        7 => Compression::LZ4_RAW,
        _ => return Err(unreadable("its compression is not Snappy, gzip, Brotli, LZ4 or Zstandard; use one of those")),
    })
}
