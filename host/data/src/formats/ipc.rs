//! Reads Arrow's IPC stream and file formats. Feather is the file format, and `save_to_disk` writes streams.
//!
//! A record batch is decoded whole, and dictionaries stay until they are replaced. [`read`] and [`peak_bytes`] walk
//! the same messages, so the bound covers every allocation that reading makes.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow_buffer::{Buffer, MutableBuffer};
use arrow_ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow_ipc::{CompressionType, Message, convert, root_as_footer, root_as_message};
use arrow_schema::{DataType, Schema, SchemaRef};
use fthost_files::InputFile;
use fthost_types::{Bytes, Result};

use super::record_batch::push_rows;
use super::{RowSink, damaged, read_metadata};

const FILE_MAGIC: &[u8; 6] = b"ARROW1";
/// Writers since Arrow 0.15 put this marker before the length of a message's header.
const CONTINUATION: [u8; 4] = [0xff; 4];
/// arrow-ipc decompresses a larger buffer as a stream, into a vector that doubles.
const LARGEST_EXACT_BUFFER: u64 = 64 << 20;
/// No codec makes a buffer smaller by more than this factor. Zstandard, the best, spells 128 KiB in four bytes.
const MAX_COMPRESSION_RATIO: u64 = 1 << 15;
/// What each array of a batch takes besides its buffers: its field in the schema, its structs and its JSON writer.
const BYTES_PER_ARRAY: u64 = 2 << 10;

/// A message's header, and where its body lies in the file.
struct Frame {
    header: Vec<u8>,
    body_start: u64,
    body_len: u64,
}

impl Frame {
    /// Reads the header of the message at `start`. Returns `None` at the end of a stream.
    fn read(input: &InputFile, start: u64) -> Result<Option<Self>> {
        if start == input.len {
            return Ok(None);
        }
        let mut word: [u8; 4] = read_array(input, start)?;
        let mut header_start = start + 4;
        if word == CONTINUATION {
            word = read_array(input, header_start)?;
            header_start += 4;
        }
        let header_len = u64::from(u32::from_le_bytes(word));
        if header_len == 0 {
            return Ok(None);
        }
        let header = read_metadata(input, header_start, header_len)?;
        let body_start = header_start + header_len;
        let body_len = u64::try_from(root_as_message(&header).map_err(damaged)?.bodyLength()).map_err(damaged)?;
        if body_start.saturating_add(body_len) > input.len {
            return Err(damaged("a batch ends past the end of the file"));
        }
        Ok(Some(Self { header, body_start, body_len }))
    }

    fn message(&self) -> Result<Message<'_>> {
        root_as_message(&self.header).map_err(damaged)
    }

    fn read_body(&self, input: &InputFile) -> Result<Buffer> {
        let mut body = MutableBuffer::try_from_len_zeroed(self.body_len as usize).map_err(damaged)?;
        input.file.read_exact_at(&mut body, self.body_start).map_err(damaged)?;
        Ok(body.into())
    }
}

fn read_array<const N: usize>(input: &InputFile, start: u64) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    input.file.read_exact_at(&mut bytes, start).map_err(damaged)?;
    Ok(bytes)
}

/// Where the next message is found.
enum Position {
    /// In a stream, each message follows the one before.
    Stream(u64),
    /// In a file, the footer lists the offsets of the dictionaries and of the record batches.
    File(std::vec::IntoIter<u64>),
}

/// The dictionaries and record batches of a file or a stream, in the order in which they are decoded.
struct Frames<'a> {
    input: &'a InputFile,
    schema: SchemaRef,
    /// The length of the footer, or of the message that holds a stream's schema.
    metadata_len: Bytes,
    position: Position,
}

impl<'a> Frames<'a> {
    fn open(input: &'a InputFile) -> Result<Self> {
        if &read_array(input, 0)? != FILE_MAGIC {
            let first = Frame::read(input, 0)?.ok_or_else(|| damaged("it has no schema"))?;
            let schema = convert_schema(first.message()?.header_as_schema())?;
            let position = Position::Stream(first.body_start + first.body_len);
            return Ok(Self { input, schema, metadata_len: first.header.len().into(), position });
        }
        // The file ends with the footer, four bytes of its length, and the magic.
        let footer_end = input.len.saturating_sub(10);
        let footer_len = read_footer_length(read_array(input, footer_end)?).map_err(damaged)? as u64;
        let footer_start = footer_end.checked_sub(footer_len).ok_or_else(|| damaged("its footer is too long"))?;
        let footer = read_metadata(input, footer_start, footer_len)?;
        let footer = root_as_footer(&footer).map_err(damaged)?;
        let blocks = footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten();
        let offsets: Vec<_> = blocks.map(|block| block.offset().unsigned_abs()).collect();
        let schema = convert_schema(footer.schema())?;
        Ok(Self { input, schema, metadata_len: Bytes(footer_len), position: Position::File(offsets.into_iter()) })
    }

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        match &mut self.position {
            Position::Stream(start) => {
                let frame = Frame::read(self.input, *start)?;
                if let Some(frame) = &frame {
                    *start = frame.body_start + frame.body_len;
                }
                Ok(frame)
            }
            Position::File(offsets) => {
                let Some(start) = offsets.next() else { return Ok(None) };
                Frame::read(self.input, start)?.ok_or_else(|| damaged("a batch is missing")).map(Some)
            }
        }
    }
}

fn convert_schema(schema: Option<arrow_ipc::Schema>) -> Result<SchemaRef> {
    let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
    if !schema.endianness().equals_to_target_endianness() {
        return Err(damaged("its numbers are big-endian"));
    }
    convert::try_fb_to_schema(schema).map(Arc::new).map_err(damaged)
}

/// Returns the arrays that a message holds, which are either rows or the entries of a dictionary.
fn arrays_of(message: Message<'_>) -> Option<arrow_ipc::RecordBatch<'_>> {
    message.header_as_dictionary_batch().map_or(message.header_as_record_batch(), |dictionary| dictionary.data())
}

pub fn read(input: &InputFile, is_known_column: &dyn Fn(&str) -> bool, rows: &mut RowSink) -> Result<()> {
    let mut frames = Frames::open(input)?;
    let mut dictionaries = HashMap::new();
    while let Some(frame) = frames.next_frame()? {
        let message = frame.message()?;
        let version = message.version();
        if let Some(batch) = arrays_of(message) {
            // The plan counts nothing from the first batch that fails this check.
            decompressed_bytes(input, &frame, batch)?;
        }
        let body = frame.read_body(input)?;
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            read_dictionary(&body, dictionary, &frames.schema, &mut dictionaries, &version).map_err(damaged)?;
            continue;
        }
        let batch = message.header_as_record_batch().ok_or_else(|| damaged("a message is not a record batch"))?;
        let batch = read_record_batch(&body, batch, frames.schema.clone(), &dictionaries, None, &version);
        drop(body);
        if !push_rows(batch.map_err(damaged)?, is_known_column, rows)? {
            break;
        }
    }
    Ok(())
}

/// Raises `peak` to the most memory that [`read`] holds at once. On a damaged file, `peak` covers what is read
/// before the same error.
pub fn peak_bytes(input: &InputFile, peak: &mut Bytes) -> Result<()> {
    let mut frames = Frames::open(input)?;
    let has_wide_values = has_wide_values(&frames.schema);
    // The schema is held as it was read and as it was converted.
    let metadata = frames.metadata_len + frames.metadata_len;
    let mut dictionaries: HashMap<i64, Bytes> = HashMap::new();
    let mut all_dictionaries = Bytes::ZERO;
    *peak = metadata.max(*peak);
    while let Some(frame) = frames.next_frame()? {
        let message = frame.message()?;
        let dictionary = message.header_as_dictionary_batch();
        let mut decoded = Bytes(frame.body_len) + frame.header.len().into();
        let mut scratch = Bytes::ZERO;
        if let Some(batch) = arrays_of(message) {
            let decompressed = decompressed_bytes(input, &frame, batch)?;
            decoded = decoded + decompressed.buffers + array_bytes(&frame, batch, has_wide_values);
            scratch = decompressed.window;
        }
        let mut held = metadata + all_dictionaries + decoded + scratch;
        if let Some(dictionary) = dictionary {
            let size = dictionaries.entry(dictionary.id()).or_default();
            all_dictionaries -= *size;
            if dictionary.isDelta() {
                // The old entries and the new ones are copied into one array.
                *size += decoded;
                held += *size;
            } else {
                *size = decoded;
            }
            all_dictionaries += *size;
        }
        *peak = held.max(*peak);
    }
    Ok(())
}

/// Whether any values must be aligned to 16 bytes. The format aligns buffers to 8, so theirs may be copied.
fn has_wide_values(schema: &Schema) -> bool {
    use DataType::*;
    schema.flattened_fields().into_iter().any(|field| {
        let values = if let Dictionary(_, values) = field.data_type() { values } else { field.data_type() };
        matches!(values, Utf8View | BinaryView | Decimal128(..) | Decimal256(..))
    })
}

/// Returns the memory that the arrays of a batch take besides its body and its decompressed buffers.
fn array_bytes(frame: &Frame, batch: arrow_ipc::RecordBatch, has_wide_values: bool) -> Bytes {
    const WIDEST_VALUE: u64 = 32;
    let nodes = || batch.nodes().into_iter().flatten();
    let structs = Bytes(nodes().count() as u64 * BYTES_PER_ARRAY);
    if !has_wide_values {
        return structs;
    }
    let copies: Bytes = nodes().map(|node| Bytes(node.length().unsigned_abs().saturating_mul(WIDEST_VALUE))).sum();
    structs + copies.min(Bytes(frame.body_len))
}

#[derive(Default)]
struct Decompressed {
    buffers: Bytes,
    /// The most that the decompressor itself takes for one buffer.
    window: Bytes,
}

/// Returns the memory that decompressing a batch takes, from the headers of its buffers. It refuses an impossible size.
fn decompressed_bytes(input: &InputFile, frame: &Frame, batch: arrow_ipc::RecordBatch) -> Result<Decompressed> {
    let mut total = Decompressed::default();
    let Some(compression) = batch.compression() else { return Ok(total) };
    for buffer in batch.buffers().into_iter().flatten().filter(|buffer| buffer.length() > 0) {
        // A buffer begins with its full length, which is negative if it is not compressed. Then comes the header of
        // an LZ4 or Zstandard frame: four bytes of magic, a byte of flags, and a byte that sizes the window.
        let start = frame.body_start.saturating_add(buffer.offset().unsigned_abs());
        let Ok([length @ .., _, _, _, _, flags, window_code]) = read_array::<14>(input, start) else { continue };
        let Ok(len) = u64::try_from(i64::from_le_bytes(length)) else { continue };
        if len / MAX_COMPRESSION_RATIO > buffer.length().unsigned_abs().min(frame.body_len) {
            return Err(damaged("a buffer is far too short for the length that it gives"));
        }
        let is_streamed = len > LARGEST_EXACT_BUFFER;
        let capacity = if is_streamed { (len + 1).checked_next_power_of_two().unwrap_or(u64::MAX) } else { len };
        let window = match compression.codec() {
            // LZ4 holds one block of input and two of output.
            CompressionType::LZ4_FRAME => 3 << (8 + 2 * (window_code >> 4 & 7)),
            _ if !is_streamed => 0,
            // A Zstandard frame of a single segment is its own window.
            _ if flags & 0x20 != 0 => len,
            _ => 2 << (10 + (window_code >> 3)),
        };
        total.buffers += Bytes(capacity);
        total.window = total.window.max(Bytes(window));
    }
    Ok(total)
}
