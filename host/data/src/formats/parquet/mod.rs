//! Reads Parquet files, in memory that is bounded by their largest pages and not by their numbers of rows or row
//! groups.

mod footer;
mod levels;
mod page_headers;
mod row_meter;
mod thrift_compact;

use std::fs::File;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields};
use fthost_files::InputFile;
use fthost_types::{Bytes, Result};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{FieldLevels, ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use self::footer::{Footer, RowGroup};
use self::page_headers::ReadPlan;
use self::row_meter::RowMeter;
use super::record_batch::push_rows;
use super::{BLOCK_ALLOWANCE, RowSink, damaged, unreadable};

/// Raises `peak` to the most memory that [`read`] holds at once, if that is above [`BLOCK_ALLOWANCE`]. On a damaged
/// file, `peak` covers what is read before the same error.
pub fn peak_bytes(input: &InputFile, peak: &mut Bytes) -> Result<()> {
    let footer = Footer::open(input)?;
    footer.each_row_group(|group| {
        // Each page header costs a read, which is spared where the whole row group could not raise the plan.
        if ReadPlan::upper_bound(&footer.schema, &group) > BLOCK_ALLOWANCE.max(*peak) {
            *peak = ReadPlan::of(input, &footer.schema, &group)?.peak.max(*peak);
        }
        Ok(true)
    })
}

pub fn read(input: &InputFile, is_known_column: &dyn Fn(&str) -> bool, rows: &mut RowSink) -> Result<()> {
    let footer = Footer::open(input)?;
    let fields = arrow_fields(&footer)?;
    let file = Arc::new(input.file.try_clone().map_err(unreadable)?);
    let metadata = ParquetMetaData::new(FileMetaData::new(1, 0, None, None, footer.schema.clone(), None), Vec::new());
    footer.each_row_group(|group| {
        let batch_rows = ReadPlan::of(input, &footer.schema, &group)?.batch_rows as usize;
        let meter = RowMeter::default();
        let pages = GroupPages { file: &file, metadata: &metadata, group: &group, meter: &meter };
        let mut batches =
            ParquetRecordBatchReader::try_new_with_row_groups(&fields, &pages, batch_rows, None).map_err(damaged)?;
        let mut rows_read = 0;
        while rows_read < group.rows {
            meter.begin_row()?;
            let batch = batches.next().ok_or_else(|| damaged("a row group has fewer rows than its footer says"))?;
            let batch = batch.map_err(|cause| meter.take_error().unwrap_or_else(|| damaged(cause)))?;
            rows_read += batch.num_rows() as u64;
            if !push_rows(batch, is_known_column, rows)? {
                return Ok(false);
            }
        }
        meter.begin_row()?;
        if rows_read > group.rows || batches.next().is_some() {
            return Err(damaged("a row group has more rows than its footer says"));
        }
        Ok(true)
    })
}

/// Returns the Arrow types that the columns are decoded to.
fn arrow_fields(footer: &Footer) -> Result<FieldLevels> {
    let entries = Vec::from_iter(footer.arrow_schema_entry()?);
    let written = parquet_to_arrow_schema(&footer.schema, Some(&entries)).map_err(damaged)?;
    let wanted: Fields = written.fields().iter().map(field_with_views).collect();
    parquet_to_arrow_field_levels(&footer.schema, ProjectionMask::all(), Some(&wanted)).map_err(damaged)
}

fn field_with_views(field: &FieldRef) -> FieldRef {
    Arc::new(field.as_ref().clone().with_data_type(type_with_views(field.data_type())))
}

/// Replaces strings with views, which point into a page or a dictionary instead of copying from it.
fn type_with_views(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        Utf8 | LargeUtf8 => Utf8View,
        Binary | LargeBinary => BinaryView,
        Dictionary(_, values) => type_with_views(values),
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
            List(field_with_views(item))
        }
        Struct(fields) => Struct(fields.iter().map(field_with_views).collect()),
        Map(entries, is_sorted) => Map(field_with_views(entries), *is_sorted),
        other => other.clone(),
    }
}

/// Gives the parquet crate the pages of one row group.
struct GroupPages<'a> {
    file: &'a Arc<File>,
    /// The file's schema, with no row groups. The crate wants those only for virtual columns.
    metadata: &'a ParquetMetaData,
    group: &'a RowGroup,
    meter: &'a RowMeter,
}

impl RowGroups for GroupPages<'_> {
    fn num_rows(&self) -> usize {
        self.group.rows as usize
    }

    fn column_chunks(&self, index: usize) -> ParquetResult<Box<dyn PageIterator>> {
        let column = self.metadata.file_metadata().schema_descr().column(index);
        let chunk = &self.group.chunks[index];
        let chunk = ColumnChunkMetaData::builder(column.clone())
            .set_compression(chunk.compression)
            .set_data_page_offset(chunk.range.start as i64)
            .set_total_compressed_size((chunk.range.end - chunk.range.start) as i64)
            .build()?;
        let mut pages: Box<dyn PageReader> =
            Box::new(SerializedPageReader::new(self.file.clone(), &chunk, self.num_rows(), None)?);
        if column.max_rep_level() > 0 {
            pages = self.meter.watch(column, pages);
        }
        Ok(Box::new(SingleChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(self.metadata.row_groups().iter())
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.metadata
    }
}

struct SingleChunk(Option<Box<dyn PageReader>>);

impl Iterator for SingleChunk {
    type Item = ParquetResult<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for SingleChunk {}
