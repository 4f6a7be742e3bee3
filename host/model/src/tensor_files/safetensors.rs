//! The safetensors format: reading a header, and streaming a file out of the arena.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use fthost_backend::{DType, Device};
use fthost_files::InputFile;
use safetensors::Dtype;
pub use safetensors::Dtype as StoredType;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};

use super::header::{Entry, EntrySink, Form, MAX_HEADERS};
use super::named_buf::NamedBuf;

/// Hands each tensor to `sink`, and returns the size of the header in bytes. An error is a phrase to follow the file's
/// name.
///
/// The safetensors crate would hold the whole header in memory, at several times the size of its text.
pub(super) fn read_header(input: &InputFile, max_header_bytes: u64, sink: EntrySink) -> Result<u64, String> {
    let cut_short = |expected| format!("is cut short: it has {} bytes of {expected}; download it again", input.len);
    let mut prefix = [0; 8];
    input.file.read_exact_at(&mut prefix, 0).map_err(|_| cut_short("at least 8".to_owned()))?;
    let len = u64::from_le_bytes(prefix);
    if len > max_header_bytes {
        return Err(format!("is not a safetensors file, or its header is larger than the limit of {MAX_HEADERS}"));
    }
    let start = 8 + len;
    if start > input.len {
        return Err(cut_short(format!("at least {start}")));
    }

    let mut file = &input.file;
    file.seek(SeekFrom::Start(8)).map_err(|cause| format!("cannot be read: {cause}"))?;
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(file.take(len)));
    let mut reader = HeaderReader { sink, data_start: start, spans: Vec::new(), refusal: None };
    if let Err(cause) = json.deserialize_map(&mut reader).and_then(|()| json.end()) {
        return Err(reader.refusal.unwrap_or_else(|| format!("has a damaged header: {cause}")));
    }

    reader.spans.sort_unstable();
    let mut data_len = 0;
    for (first, end) in reader.spans {
        if first != data_len {
            return Err(format!("has a damaged header: its tensors overlap or leave a gap at the offset {first}"));
        }
        data_len = end;
    }
    let end = start.saturating_add(data_len as u64);
    if end > input.len {
        return Err(cut_short(end.to_string()));
    }
    if end < input.len {
        return Err(format!("is damaged: it has {} bytes, and its header says {end}", input.len));
    }
    Ok(start)
}

/// Reads the JSON of a header one tensor at a time.
struct HeaderReader<'a> {
    sink: EntrySink<'a>,
    /// The position in the file from which the header counts its offsets.
    data_start: u64,
    /// The first byte and the end of each tensor so far.
    spans: Vec<(usize, usize)>,
    /// Why `sink` refused a tensor, if it did.
    refusal: Option<String>,
}

impl<'de> Visitor<'de> for &mut HeaderReader<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a map of tensors")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<(), Map::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let TensorInfo { dtype, shape, data_offsets: (first, end) } = map.next_value()?;
            let bits = shape.iter().copied().try_fold(dtype.bitsize(), usize::checked_mul);
            if bits.is_none() || bits != end.checked_sub(first).and_then(|bytes| bytes.checked_mul(8)) {
                return Err(de::Error::custom(format!("the offsets of {name} do not fit its shape and its type")));
            }
            self.spans.push((first, end));
            let form = Form { dtype: Ok(dtype), shape, axes: None };
            self.refusal =
                (self.sink)(&name, Entry { form, offset: self.data_start.saturating_add(first as u64) }).err();
            if let Some(refusal) = &self.refusal {
                return Err(de::Error::custom(refusal));
            }
        }
        Ok(())
    }
}

/// What a header says about one tensor.
pub struct TensorHeader {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: StoredType,
}

impl TensorHeader {
    /// Describes a tensor in one of the backends' types of floats.
    pub fn of_floats(name: String, shape: Vec<usize>, dtype: DType) -> Self {
        let dtype = match dtype {
            DType::Bf16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            _ => Dtype::F32,
        };
        Self { name, shape, dtype }
    }

    /// The size of the tensor's elements together.
    pub fn bytes(&self) -> usize {
        self.shape.iter().copied().fold(self.dtype.bitsize(), usize::saturating_mul) / 8
    }
}

/// Writes the header for tensors with these names, shapes and types, whose bytes are to follow in this order.
pub fn write_header<'a>(
    tensors: impl Iterator<Item = (&'a str, Vec<usize>, DType)>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let headers: Vec<_> =
        tensors.map(|(name, shape, dtype)| TensorHeader::of_floats(name.to_owned(), shape, dtype)).collect();
    write_stored_header(headers.iter(), out)
}

/// Like [`write_header`], but for tensors of any type.
pub fn write_stored_header<'a>(tensors: impl Iterator<Item = &'a TensorHeader>, out: &mut dyn Write) -> io::Result<()> {
    let mut end = 0;
    let mut infos = Vec::new();
    for tensor in tensors {
        let start = end;
        end += tensor.bytes();
        let info = TensorInfo { dtype: tensor.dtype, shape: tensor.shape.clone(), data_offsets: (start, end) };
        infos.push((tensor.name.clone(), info));
    }
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let header = Metadata::new(Some(format), infos).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)
}

/// Writes a whole file of named f32 buffers, downloading a piece at a time.
pub fn write_tensors(device: &mut Device, tensors: &[NamedBuf], out: &mut dyn Write) -> io::Result<()> {
    write_header(tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.shape.clone(), DType::F32)), out)?;
    for NamedBuf { buf, .. } in tensors {
        device.download(*buf, &mut |piece| out.write_all(piece)).map_err(|error| match error {
            fthost_backend::Error::Transfer(cause) => cause,
            other => io::Error::other(other),
        })?;
    }
    Ok(())
}
