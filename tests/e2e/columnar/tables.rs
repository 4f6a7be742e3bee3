//! Builds Arrow tables in each of the layouts that a column can have, and saves them as Parquet or Arrow.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, BinaryArray, DictionaryArray, LargeListArray, LargeStringArray, ListArray, RecordBatch, RunArray,
    StringArray, StringViewArray, StructArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{DictionaryHandling, FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::Field;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

/// The Arrow types that can hold a column of text.
#[derive(Clone, Copy, Debug)]
pub enum Strings {
    Plain,
    Large,
    View,
    Binary,
    Dictionary,
    RunEnds,
}

impl Strings {
    pub const ALL: [Self; 6] = [Self::Plain, Self::Large, Self::View, Self::Binary, Self::Dictionary, Self::RunEnds];

    pub fn array<'a>(self, texts: impl IntoIterator<Item = &'a str>) -> ArrayRef {
        let texts = texts.into_iter();
        match self {
            Self::Plain => Arc::new(StringArray::from_iter_values(texts.collect::<Vec<_>>())),
            Self::Large => Arc::new(LargeStringArray::from_iter_values(texts.collect::<Vec<_>>())),
            Self::View => Arc::new(StringViewArray::from_iter_values(texts)),
            Self::Binary => Arc::new(BinaryArray::from_iter_values(texts.collect::<Vec<_>>())),
            Self::Dictionary => Arc::new(DictionaryArray::<Int32Type>::from_iter(texts)),
            Self::RunEnds => Arc::new(RunArray::<Int32Type>::from_iter(texts)),
        }
    }
}

pub fn table<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true))).unwrap()
}

pub fn structs<const N: usize>(members: [(&str, ArrayRef); N]) -> ArrayRef {
    Arc::new(StructArray::from(table(members)))
}

/// Splits `items` into consecutive lists of these lengths.
pub fn lists(items: ArrayRef, lengths: impl IntoIterator<Item = usize>, is_large: bool) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    if is_large {
        Arc::new(LargeListArray::new(item, OffsetBuffer::from_lengths(lengths), items, None))
    } else {
        Arc::new(ListArray::new(item, OffsetBuffer::from_lengths(lengths), items, None))
    }
}

/// Gives a column of strings the extension type under which pyarrow saves JSON.
pub fn json_field(name: &str, array: &ArrayRef) -> Field {
    let extension = HashMap::from([("ARROW:extension:name".to_owned(), "arrow.json".to_owned())]);
    Field::new(name, array.data_type().clone(), true).with_metadata(extension)
}

/// Properties that put a whole column into one page, or into its dictionary, as pyarrow does with up to 1,024 rows.
pub fn large_pages() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_data_page_size_limit(1 << 30).set_dictionary_page_size_limit(1 << 30)
}

pub fn parquet(batches: &[RecordBatch], properties: WriterPropertiesBuilder) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batches[0].schema(), Some(properties.build())).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

/// The ways to frame Arrow's record batches.
#[derive(Clone, Copy, Debug)]
pub enum Ipc {
    File,
    Stream,
    /// A stream whose dictionaries grow with each batch, instead of being replaced.
    DeltaStream,
}

pub fn arrow(batches: &[RecordBatch], format: Ipc, compression: Option<CompressionType>) -> Vec<u8> {
    // pyarrow aligns buffers to eight bytes.
    let options = IpcWriteOptions::try_new(8, false, arrow_ipc::MetadataVersion::V5).unwrap();
    let mut options = options.try_with_compression(compression).unwrap();
    if !matches!(format, Ipc::Stream) {
        options = options.with_dictionary_handling(DictionaryHandling::Delta);
    }
    let schema = batches[0].schema();
    if let Ipc::File = format {
        let mut writer = FileWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
        batches.iter().for_each(|batch| writer.write(batch).unwrap());
        return writer.into_inner().unwrap();
    }
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}
