//! Turns the rows of an Arrow record batch into JSON objects.
//!
//! arrow-json writes a whole row before its length can be checked, and a row whose lists repeat a dictionary's
//! entries can be thousands of times as large as its file. So this module writes texts and containers itself, into a
//! buffer with a limit, and leaves numbers and dates to arrow-json.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayAccessor, ListLikeArray, MapArray, RecordBatch, StructArray, UnionArray, downcast_dictionary_array,
    downcast_run_array, make_array,
};
use arrow_json::writer::{EncoderOptions, make_encoder};
use arrow_schema::{DataType, Field, FieldRef, Fields, TimeUnit};
use fthost_types::{Bytes, Result};
use serde_json::value::RawValue;

use super::json_buffer::JsonBuffer;
use super::{RowSink, row_too_long, unreadable};
use crate::{MAX_ROW, bad_dataset, media};

/// Appends the value at an index of one array. For a null it appends nothing, and returns false.
type ValueWriter<'a> = Box<dyn FnMut(usize, &mut JsonBuffer) -> Result<bool> + 'a>;

/// The column at the top of the schema that an array belongs to.
#[derive(Clone, Copy)]
struct Column<'a> {
    name: &'a str,
    /// Whether the column may be trained on. Its binary values are then UTF-8 text, as some writers store text.
    is_text: bool,
    /// Whether the array is part of an image, a video or audio. A row in which it holds anything is refused.
    is_media: bool,
}

/// Whether a struct has the fields in which the `datasets` package stores an image, a video or audio.
fn is_media_struct(fields: &Fields) -> bool {
    fields.len() == 2
        && fields.find("bytes").is_some_and(|(_, bytes)| is_binary(bytes))
        && fields.find("path").is_some()
}

fn is_binary(field: &Field) -> bool {
    // Where every row has only a path, a writer may give the bytes no type.
    matches!(field.data_type(), DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::Null)
}

/// Hands each row of `batch` to `rows`, and returns whether more are wanted.
/// `is_known_column` says whether a column of that name may be trained on.
pub fn push_rows(batch: RecordBatch, is_known_column: &dyn Fn(&str) -> bool, rows: &mut RowSink) -> Result<bool> {
    let Some(last) = batch.num_rows().checked_sub(1) else { return Ok(true) };
    let columns = StructArray::from(batch);
    let mut write_row =
        object_writer(&columns, |name| Column { name, is_text: is_known_column(name), is_media: false })?;
    let mut json_of = |index| {
        let mut text = JsonBuffer::new(MAX_ROW);
        write_row(index, &mut text)?;
        text.finish()
    };
    for index in 0..last {
        if !rows.push(&json_of(index)?)? {
            return Ok(false);
        }
    }
    // A batch is often one long row. Its decoded values are freed before the row is tokenized.
    let json = json_of(last)?;
    drop(write_row);
    drop(columns);
    rows.push(&json)
}

fn value_writer<'a>(field: &'a Field, array: &'a dyn Array, column: Column<'a>) -> Result<ValueWriter<'a>> {
    let mut write: ValueWriter = match array.data_type() {
        DataType::Null => Box::new(|_, _| Ok(false)),
        DataType::Utf8 => string_writer(field, array.as_string::<i32>(), column),
        DataType::LargeUtf8 => string_writer(field, array.as_string::<i64>(), column),
        DataType::Utf8View => string_writer(field, array.as_string_view(), column),
        DataType::Binary => binary_writer(array.as_binary::<i32>(), column),
        DataType::LargeBinary => binary_writer(array.as_binary::<i64>(), column),
        DataType::BinaryView => binary_writer(array.as_binary_view(), column),
        DataType::FixedSizeBinary(_) => {
            binary_writer(array.as_fixed_size_binary(), Column { is_text: false, ..column })
        }
        DataType::List(item) => list_writer(item, array.as_list::<i32>(), column)?,
        DataType::LargeList(item) => list_writer(item, array.as_list::<i64>(), column)?,
        DataType::ListView(item) => list_writer(item, array.as_list_view::<i32>(), column)?,
        DataType::LargeListView(item) => list_writer(item, array.as_list_view::<i64>(), column)?,
        DataType::FixedSizeList(item, _) => list_writer(item, array.as_fixed_size_list(), column)?,
        DataType::Struct(fields) => {
            let is_media = is_media_struct(fields);
            object_writer(array.as_struct(), |_| Column { is_media, ..column })?
        }
        DataType::Map(..) => map_writer(array.as_map(), column)?,
        DataType::Union(..) => union_writer(array.as_union(), column)?,
        DataType::Dictionary(..) => downcast_dictionary_array! {
            array => {
                let mut write_entry = value_writer(field, array.values(), column)?;
                Box::new(move |index, text| match array.key(index) {
                    Some(key) => write_entry(key, text),
                    None => Ok(false),
                })
            },
            other => return Err(unreadable(format_args!("{:?} has the type {other}", column.name))),
        },
        DataType::RunEndEncoded(_, values) => downcast_run_array! {
            array => {
                let mut write_run = value_writer(values, array.values(), column)?;
                Box::new(move |index, text| write_run(array.get_physical_index(index), text))
            },
            other => return Err(unreadable(format_args!("{:?} has the type {other}", column.name))),
        },
        DataType::Timestamp(unit, Some(zone)) if !zone.starts_with(['+', '-']) => utc_writer(array, *unit),
        _ => scalar_writer(array)?,
    };
    Ok(match array.nulls() {
        Some(nulls) => Box::new(move |index, text| if nulls.is_null(index) { Ok(false) } else { write(index, text) }),
        None => write,
    })
}

/// Writes strings. A string of Arrow's JSON extension type is written as the value that it spells.
fn string_writer<'a>(
    field: &Field,
    strings: impl ArrayAccessor<Item = &'a str> + 'a,
    column: Column<'a>,
) -> ValueWriter<'a> {
    let is_json = field.extension_type_name() == Some("arrow.json");
    Box::new(move |index, text| {
        let string = strings.value(index);
        if column.is_media && !string.is_empty() {
            return Err(media::refusal(column.name));
        }
        if Bytes::from(string.len()) > MAX_ROW {
            return Err(row_too_long());
        }
        match is_json.then(|| serde_json::from_str::<&RawValue>(string)) {
            Some(Ok(value)) => text.push_json(value.get().as_bytes())?,
            _ => text.push_string(string)?,
        }
        Ok(true)
    })
}

/// Writes binary values as text if the column holds text, and otherwise in hexadecimal.
fn binary_writer<'a>(values: impl ArrayAccessor<Item = &'a [u8]> + 'a, column: Column<'a>) -> ValueWriter<'a> {
    Box::new(move |index, text| {
        let bytes = values.value(index);
        // Text may begin as a signature does, but a file of media is not UTF-8.
        if (column.is_media && !bytes.is_empty()) || (media::is_media_file(bytes) && str::from_utf8(bytes).is_err()) {
            return Err(media::refusal(column.name));
        }
        if column.is_text {
            let not_text = |_| bad_dataset(format!("{:?} has bytes that are not UTF-8; expected text", column.name));
            text.push_string(str::from_utf8(bytes).map_err(not_text)?)?;
        } else {
            text.push_json(b"\"")?;
            bytes.iter().try_for_each(|byte| write!(text, "{byte:02x}")).map_err(|_| row_too_long())?;
            text.push_json(b"\"")?;
        }
        Ok(true)
    })
}

fn list_writer<'a>(item: &'a Field, lists: &'a impl ListLikeArray, column: Column<'a>) -> Result<ValueWriter<'a>> {
    let mut write_item = value_writer(item, lists.values(), column)?;
    Ok(Box::new(move |index, text| {
        text.push_json(b"[")?;
        for (position, item) in lists.element_range(index).enumerate() {
            if position > 0 {
                text.push_json(b",")?;
            }
            if !write_item(item, text)? {
                text.push_json(b"null")?;
            }
        }
        text.push_json(b"]")?;
        Ok(true)
    }))
}

/// Appends a member to an object, unless its value is null.
fn push_member(name: &str, write_value: &mut ValueWriter, index: usize, text: &mut JsonBuffer) -> Result<()> {
    let start = text.len();
    text.push_key(name)?;
    if !write_value(index, text)? {
        text.truncate(start);
    }
    Ok(())
}

/// Writes structs. `column_of` gives the column that a member of that name belongs to.
fn object_writer<'a>(structs: &'a StructArray, column_of: impl Fn(&'a str) -> Column<'a>) -> Result<ValueWriter<'a>> {
    let mut members = Vec::new();
    for (field, array) in structs.fields().iter().zip(structs.columns()) {
        members.push((field.name(), value_writer(field, array, column_of(field.name()))?));
    }
    Ok(Box::new(move |index, text| {
        text.push_json(b"{")?;
        for (name, write_value) in &mut members {
            push_member(name, write_value, index, text)?;
        }
        text.push_json(b"}")?;
        Ok(true)
    }))
}

/// Writes maps as objects. A key that is not a string is named by its JSON.
fn map_writer<'a>(maps: &'a MapArray, column: Column<'a>) -> Result<ValueWriter<'a>> {
    let (key_field, value_field) = maps.entries_fields();
    let mut write_key = value_writer(key_field, maps.keys(), column)?;
    let mut write_value = value_writer(value_field, maps.values(), column)?;
    Ok(Box::new(move |index, text| {
        text.push_json(b"{")?;
        let offsets = maps.value_offsets();
        for entry in offsets[index] as usize..offsets[index + 1] as usize {
            let mut key = JsonBuffer::new(MAX_ROW);
            write_key(entry, &mut key)?;
            let key = key.finish()?;
            let name = serde_json::from_str::<String>(&key).unwrap_or(key);
            push_member(&name, &mut write_value, entry, text)?;
        }
        text.push_json(b"}")?;
        Ok(true)
    }))
}

fn union_writer<'a>(unions: &'a UnionArray, column: Column<'a>) -> Result<ValueWriter<'a>> {
    let mut variants = Vec::new();
    for (type_id, field) in unions.fields().iter() {
        variants.push((type_id, value_writer(field, unions.child(type_id), column)?));
    }
    Ok(Box::new(move |index, text| {
        let variant = variants.iter_mut().find(|(type_id, _)| *type_id == unions.type_id(index));
        let Some((_, write_value)) = variant else { return Ok(false) };
        write_value(unions.value_offset(index), text)
    }))
}

/// Writes timestamps with a named time zone as the same instants in UTC, which needs no table of zones.
fn utc_writer(timestamps: &dyn Array, unit: TimeUnit) -> ValueWriter<'_> {
    let in_utc = DataType::Timestamp(unit, Some("+00:00".into()));
    Box::new(move |index, text| {
        let timestamp = timestamps.slice(index, 1).into_data().into_builder().data_type(in_utc.clone());
        let timestamp = make_array(timestamp.build().map_err(unreadable)?);
        scalar_writer(&timestamp)?(0, text)
    })
}

/// Writes numbers, booleans, dates and times, each of which is short.
fn scalar_writer(scalars: &dyn Array) -> Result<ValueWriter<'_>> {
    static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);
    // arrow-json only passes the field on to custom encoders, and there are none.
    static ANY_FIELD: LazyLock<FieldRef> = LazyLock::new(|| Arc::new(Field::new("", DataType::Null, true)));
    let mut encoder = make_encoder(&ANY_FIELD, scalars, &OPTIONS).map_err(unreadable)?;
    let mut json = Vec::new();
    Ok(Box::new(move |index, text| {
        json.clear();
        encoder.encode(index, &mut json);
        text.push_json(&json)?;
        Ok(true)
    }))
}
