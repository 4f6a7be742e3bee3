//! Reads Thrift's compact protocol, in which Parquet writes its footer and its page headers, straight from a file.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fthost_types::Result;
use thrift::TConfiguration;
use thrift::protocol::{TCompactInputProtocol, TInputProtocol, TType};

use crate::formats::{MAX_METADATA, damaged};

/// A range of a file. Reading it leaves the file's own offset alone.
struct FileRange<'a> {
    file: &'a File,
    unread: Range<u64>,
}

impl Read for FileRange<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let wanted = self.unread.end.saturating_sub(self.unread.start).min(buf.len() as u64) as usize;
        let count = self.file.read_at(&mut buf[..wanted], self.unread.start)?;
        self.unread.start += count as u64;
        Ok(count)
    }
}

/// A field of a struct, whose value comes next.
#[derive(Clone, Copy)]
pub struct Field {
    /// The field's number in `parquet.thrift`.
    pub id: i16,
    pub kind: TType,
}

pub struct Decoder<'a>(TCompactInputProtocol<&'a mut dyn Read>);

/// Runs `decode` on a range of a file. Returns its result, and the offset of the first byte that it did not read.
pub fn decode_range<T>(
    file: &File,
    range: Range<u64>,
    decode: impl FnOnce(&mut Decoder) -> Result<T>,
) -> Result<(T, u64)> {
    let mut reader = BufReader::with_capacity(1024, FileRange { file, unread: range });
    let limits = TConfiguration::builder().max_string_size(Some(MAX_METADATA.0 as usize)).build().map_err(malformed)?;
    let value = decode(&mut Decoder(TCompactInputProtocol::with_config(&mut reader, limits)))?;
    Ok((value, reader.get_ref().unread.start - reader.buffer().len() as u64))
}

fn malformed(cause: thrift::Error) -> fthost_types::Error {
    damaged(format_args!("its metadata cannot be decoded ({cause})"))
}

impl Decoder<'_> {
    pub fn begin_struct(&mut self) -> Result<()> {
        self.0.read_struct_begin().map(drop).map_err(malformed)
    }

    /// Returns the next field of the struct that was begun last, or ends that struct.
    pub fn next_field(&mut self) -> Result<Option<Field>> {
        let field = self.0.read_field_begin().map_err(malformed)?;
        match field.id {
            Some(id) => Ok(Some(Field { id, kind: field.field_type })),
            None => self.0.read_struct_end().map(|()| None).map_err(malformed),
        }
    }

    /// Skips to the value of the field with this `id`, and says whether the struct has one.
    pub fn find_field(&mut self, id: i16) -> Result<bool> {
        while let Some(field) = self.next_field()? {
            if field.id == id {
                return Ok(true);
            }
            self.skip(field.kind)?;
        }
        Ok(false)
    }

    /// Returns the number of items that follow.
    pub fn begin_list(&mut self) -> Result<usize> {
        Ok(self.0.read_list_begin().map_err(malformed)?.size.unsigned_abs() as usize)
    }

    /// Reads a size, a count, an offset or an enum's value. The protocol writes integers of every width alike.
    pub fn unsigned(&mut self) -> Result<u64> {
        u64::try_from(self.0.read_i64().map_err(malformed)?).map_err(|_| damaged("its metadata has a negative size"))
    }

    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        self.0.read_bytes().map_err(malformed)
    }

    pub fn skip(&mut self, kind: TType) -> Result<()> {
        self.0.skip(kind).map_err(malformed)
    }
}
