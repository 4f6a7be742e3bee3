//! The safetensors format: reading a header, and streaming a file out of the arena.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use fthost_backend::{Buf, DType, Device};
use fthost_files::InputFile;
use safetensors::Dtype;
pub use safetensors::Dtype as StoredType;
use safetensors::tensor::{Metadata, TensorInfo};

use super::header::{Entry, Header, MAX_HEADERS};
use super::layout::{Element, Layout};
use super::raw::RawLayout;

/// An error is a phrase to follow the file's name.
pub(super) fn read_header(input: &InputFile, max_header_bytes: u64) -> Result<Header, String> {
    let cut_short = |expected| format!("is cut short: it has {} bytes of {expected}; download it again", input.len);
    let mut prefix = [0; 8];
    input.file.read_exact_at(&mut prefix, 0).map_err(|_| cut_short("at least 8".to_owned()))?;
    let len = u64::from_le_bytes(prefix);
    if len > max_header_bytes {
        return Err(format!("is not a safetensors file, or its header is larger than the limit of {MAX_HEADERS}"));
    }
    let start = 8 + len;
    let mut text = vec![0; len as usize];
    input.file.read_exact_at(&mut text, 8).map_err(|_| cut_short(format!("at least {start}")))?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|cause| format!("has a damaged header: {cause}"))?;
    let end = start.saturating_add(header.data_len() as u64);
    if end > input.len {
        return Err(cut_short(end.to_string()));
    }
    if end < input.len {
        return Err(format!("is damaged: it has {} bytes, and its header says {end}", input.len));
    }
    let entry = |(name, info): (String, &TensorInfo)| {
        let element = match info.dtype {
            Dtype::F32 => Ok(Element::Native(DType::F32)),
            Dtype::BF16 => Ok(Element::Native(DType::Bf16)),
            Dtype::F16 => Ok(Element::Native(DType::F16)),
            Dtype::F64 => Ok(Element::F64),
            Dtype::F8_E4M3 => Ok(Element::F8E4M3),
            Dtype::F8_E5M2 => Ok(Element::F8E5M2),
            other => Err(format!("is {other}; expected {}", Element::EXPECTED)),
        };
        let offset = start + info.data_offsets.0 as u64;
        let layout = element.map(|element| Layout { offset, element, axes: None });
        let bytes = info.data_offsets.1 - info.data_offsets.0;
        let raw = Some(RawLayout { dtype: info.dtype, offset, bytes, axes: None });
        (name, Entry { layout, raw, shape: info.shape.clone() })
    };
    Ok(Header { len: start, entries: header.tensors().into_iter().map(entry).collect() })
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
pub fn write_tensors(device: &mut Device, tensors: &[(String, Buf)], out: &mut dyn Write) -> io::Result<()> {
    write_header(tensors.iter().map(|(name, buf)| (name.as_str(), buf.shape().to_vec(), DType::F32)), out)?;
    for (_, buf) in tensors {
        device.download(*buf, &mut |piece| out.write_all(piece)).map_err(|error| match error {
            fthost_backend::Error::Transfer(cause) => cause,
            other => io::Error::other(other),
        })?;
    }
    Ok(())
}
