//! Refuses a row whose lists are too large, before they are decoded.
//!
//! A few bytes of a page can spell millions of list items, and a row can span any number of pages, so no header
//! bounds the size of a row. The meter sees each page of a list column on its way to the parquet crate, and walks its
//! levels just ahead of the decoder.

use std::iter::{Peekable, Take};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_types::{Bytes, Error, Reason, Result};
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int32Type;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, ColumnPath, Type};

use super::levels::{Levels, Sections};
use super::page_headers::value_width;
use crate::MAX_ROW;
use crate::formats::{damaged, row_too_long};

/// The most that the lists of one row may take as arrays. That is a million numbers, and fits in the row allowance.
const MAX_DECODED_LISTS: Bytes = Bytes::mib(12);

/// Measures the rows of one row group, which must be decoded one at a time if it has lists.
#[derive(Clone, Default)]
pub struct RowMeter(Arc<Mutex<MeterState>>);

#[derive(Default)]
struct MeterState {
    columns: Vec<ColumnCursor>,
    row: RowSize,
    /// Why a page was withheld. The parquet crate would pass on only the text of an error.
    pending_error: Option<Error>,
}

impl RowMeter {
    fn state(&self) -> MutexGuard<'_, MeterState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the meter between the pages of a list column and their decoder.
    pub fn watch(&self, column: ColumnDescPtr, pages: Box<dyn PageReader>) -> Box<dyn PageReader> {
        let columns = &mut self.state().columns;
        columns.push(ColumnCursor { column, page: None, has_begun_row: false, spanned_text: Bytes::ZERO });
        Box::new(MeteredPages { pages, meter: self.clone(), index: columns.len() - 1 })
    }

    /// Measures as much of the next row as the pages in hand hold. The rest is measured as its pages are read.
    pub fn begin_row(&self) -> Result<()> {
        let MeterState { columns, row, .. } = &mut *self.state();
        *row = RowSize::default();
        for cursor in columns {
            cursor.has_begun_row = false;
            cursor.spanned_text = Bytes::ZERO;
            cursor.measure(row)?;
        }
        Ok(())
    }

    pub fn take_error(&self) -> Option<Error> {
        self.state().pending_error.take()
    }
}

/// What the current row takes in all its list columns together.
#[derive(Default)]
struct RowSize {
    arrays: Bytes,
    /// Text that is held besides the two pages of each column that the plan counts.
    text: Bytes,
}

impl RowSize {
    fn add(&mut self, arrays: Bytes, text: Bytes) -> Result<()> {
        self.arrays += arrays;
        self.text += text;
        if self.text > MAX_ROW {
            return Err(row_too_long());
        }
        if self.arrays > MAX_DECODED_LISTS {
            let found = format!("has lists that take more than the limit of {MAX_DECODED_LISTS} for one row");
            return Err(Error::invalid(Reason::TooLarge, format!("{found}; shorten them, or leave out their columns")));
        }
        Ok(())
    }
}

/// How far one list column has been measured.
struct ColumnCursor {
    column: ColumnDescPtr,
    page: Option<PageCursor>,
    has_begun_row: bool,
    /// The text in the current page, if the page was read for the current row. If the row goes on into another page,
    /// all of that text is the row's.
    spanned_text: Bytes,
}

struct PageCursor {
    repetition: Peekable<Take<Levels>>,
    definition: Levels,
    /// In a `DELTA_BYTE_ARRAY` page, how much of the value before it each value repeats.
    prefix_lengths: Option<ColumnReaderImpl<Int32Type>>,
}

impl ColumnCursor {
    fn enter(&mut self, page: &Page) -> Result<()> {
        let sections = Sections::of(page, &self.column).ok_or_else(|| damaged("a page has no room for its levels"))?;
        let count = page.num_values();
        let mut prefix_lengths = None;
        if self.column.physical_type() == PhysicalType::BYTE_ARRAY {
            // The length of each value is stored in at most four bytes.
            self.spanned_text = Bytes::from(sections.values.len()) - Bytes(4 * u64::from(count));
            if page.encoding() == Encoding::DELTA_BYTE_ARRAY {
                prefix_lengths = Some(delta_reader(sections.values, count).map_err(damaged)?);
            }
        }
        let repetition = sections.repetition.take(count as usize).peekable();
        self.page = Some(PageCursor { repetition, definition: sections.definition, prefix_lengths });
        Ok(())
    }

    /// Adds the current row's values to `row`, up to the end of the row or of the page.
    fn measure(&mut self, row: &mut RowSize) -> Result<()> {
        let Some(page) = &mut self.page else { return Ok(()) };
        // A value also has two levels of two bytes each, and an offset in each list that lies in another list.
        let item_bytes = Bytes(value_width(&self.column) + 4 * self.column.max_rep_level() as u64);
        let present = self.column.max_def_level() as u16;
        let mut prefix = Vec::new();
        while page.repetition.next_if(|level| *level > 0 || !self.has_begun_row).is_some() {
            self.has_begun_row = true;
            if let Some(prefix_lengths) = &mut page.prefix_lengths
                && page.definition.next() == Some(present)
            {
                prefix_lengths.read_records(1, None, None, &mut prefix).map_err(damaged)?;
            }
            row.add(item_bytes, Bytes(prefix.pop().map_or(0, |len| len.unsigned_abs().into())))?;
        }
        Ok(())
    }
}

/// Reads the `DELTA_BINARY_PACKED` integers at the start of `values`, by presenting them as a column of their own.
fn delta_reader(values: bytes::Bytes, count: u32) -> ParquetResult<ColumnReaderImpl<Int32Type>> {
    let integers = Arc::new(Type::primitive_type_builder("prefix_lengths", PhysicalType::INT32).build()?);
    let column = Arc::new(ColumnDescriptor::new(integers, 0, 0, ColumnPath::new(Vec::new())));
    let page = Page::DataPage {
        buf: values,
        num_values: count,
        encoding: Encoding::DELTA_BINARY_PACKED,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    Ok(ColumnReaderImpl::<Int32Type>::new(column, Box::new(SinglePage(Some(page)))))
}

struct SinglePage(Option<Page>);

impl PageReader for SinglePage {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        Ok(self.0.take())
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        let levels = self.0.as_ref().map(|page| page.num_values() as usize);
        Ok(levels.map(|levels| PageMetadata { num_rows: Some(levels), num_levels: Some(levels), is_dict: false }))
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.get_next_page().map(drop)
    }
}

impl Iterator for SinglePage {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

struct MeteredPages {
    pages: Box<dyn PageReader>,
    meter: RowMeter,
    /// The place of this column among the meter's.
    index: usize,
}

impl PageReader for MeteredPages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let MeterState { columns, row, pending_error } = &mut *self.meter.state();
        let cursor = &mut columns[self.index];
        let mut refuse = |error: Error| ParquetError::General(pending_error.insert(error).to_string());
        row.add(Bytes::ZERO, std::mem::take(&mut cursor.spanned_text)).map_err(&mut refuse)?;
        let page = self.pages.get_next_page()?;
        if let Some(page) = page.as_ref().filter(|page| page.is_data_page()) {
            cursor.enter(page).and_then(|()| cursor.measure(row)).map_err(&mut refuse)?;
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> ParquetResult<bool> {
        self.pages.at_record_boundary()
    }
}

impl Iterator for MeteredPages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
