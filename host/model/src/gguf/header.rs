//! Encodes the header of a GGUF file, which holds its metadata and the list of its tensors.

use super::tensor::GgufTensor;
use super::tensor_type::TensorType;

/// The header and every tensor are padded to a multiple of this many bytes.
pub(super) const ALIGNMENT: usize = 32;

// These are GGUF's numbers for the types of metadata values.
const TYPE_U32: u32 = 4;
const TYPE_I32: u32 = 5;
const TYPE_F32: u32 = 6;
const TYPE_BOOL: u32 = 7;
const TYPE_STRING: u32 = 8;
const TYPE_ARRAY: u32 = 9;

/// A value in the file's metadata.
pub enum GgufValue {
    U32(u32),
    Float(f32),
    Bool(bool),
    String(String),
    /// An array of i32, such as the type of each token.
    I32s(Vec<i32>),
    Floats(Vec<f32>),
    Bools(Vec<bool>),
    Strings(Vec<String>),
}

fn encode_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn encode_array_header(out: &mut Vec<u8>, element_type: u32, len: usize) {
    out.extend(TYPE_ARRAY.to_le_bytes());
    out.extend(element_type.to_le_bytes());
    out.extend((len as u64).to_le_bytes());
}

impl GgufValue {
    /// Appends the value's type, and then the value.
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(value) => {
                out.extend(TYPE_U32.to_le_bytes());
                out.extend(value.to_le_bytes());
            }
            Self::Float(value) => {
                out.extend(TYPE_F32.to_le_bytes());
                out.extend(value.to_le_bytes());
            }
            Self::Bool(value) => {
                out.extend(TYPE_BOOL.to_le_bytes());
                out.push((*value).into());
            }
            Self::String(value) => {
                out.extend(TYPE_STRING.to_le_bytes());
                encode_string(out, value);
            }
            Self::I32s(values) => {
                encode_array_header(out, TYPE_I32, values.len());
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Self::Floats(values) => {
                encode_array_header(out, TYPE_F32, values.len());
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Self::Bools(values) => {
                encode_array_header(out, TYPE_BOOL, values.len());
                out.extend(values.iter().copied().map(u8::from));
            }
            Self::Strings(values) => {
                encode_array_header(out, TYPE_STRING, values.len());
                for value in values {
                    encode_string(out, value);
                }
            }
        }
    }
}

pub(super) fn encode(metadata: &[(String, GgufValue)], tensors: &[(GgufTensor, TensorType)]) -> Vec<u8> {
    let mut header = b"GGUF\x03\0\0\0".to_vec();
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((metadata.len() as u64).to_le_bytes());
    for (key, value) in metadata {
        encode_string(&mut header, key);
        value.encode(&mut header);
    }
    let mut offset = 0;
    for (GgufTensor { name, shape, .. }, stored_as) in tensors {
        encode_string(&mut header, name);
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().rev().flat_map(|size| (*size as u64).to_le_bytes()));
        header.extend((*stored_as as u32).to_le_bytes());
        header.extend((offset as u64).to_le_bytes());
        offset += stored_as.bytes(shape).next_multiple_of(ALIGNMENT);
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    header
}
