//! Reads a GGUF file, by the format's specification and with none of fthost's code.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

const ALIGNMENT: usize = 32;
pub const F32: u32 = 0;
pub const F16: u32 = 1;
pub const MXFP4: u32 = 39;

pub struct GgufFile {
    pub metadata: Map<String, Value>,
    pub tensors: BTreeMap<String, GgufTensor>,
}

#[derive(PartialEq)]
pub struct GgufTensor {
    /// The shape in PyTorch's order.
    pub shape: Vec<usize>,
    pub stored_as: u32,
    pub bytes: Vec<u8>,
}

impl GgufTensor {
    /// The values of a tensor of floats, or the bytes of any other.
    pub fn numbers(&self) -> Vec<f64> {
        match self.stored_as {
            F32 => self.bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into()).collect(),
            F16 => self.bytes.as_chunks().0.iter().map(|bytes| decode_f16(u16::from_le_bytes(*bytes))).collect(),
            _ => self.bytes.iter().copied().map(f64::from).collect(),
        }
    }
}

fn decode_f16(bits: u16) -> f64 {
    let sign = if bits >> 15 == 0 { 1.0 } else { -1.0 };
    let exponent = i32::from((bits >> 10) & 31);
    let mantissa = f64::from(bits & 1023) + if exponent == 0 { 0.0 } else { 1024.0 };
    sign * mantissa * 2.0_f64.powi(exponent.max(1) - 25)
}

fn stored_bytes(shape: &[usize], stored_as: u32) -> usize {
    let (block_values, block_bytes) = match stored_as {
        F32 => (1, 4),
        F16 => (1, 2),
        6 => (32, 22),
        7 => (32, 24),
        8 => (32, 34),
        12 => (256, 144),
        13 => (256, 176),
        14 => (256, 210),
        MXFP4 => (32, 17),
        other => panic!("tensor type {other}"),
    };
    assert!(shape.last().unwrap().is_multiple_of(block_values), "{shape:?} as type {stored_as}");
    shape.iter().product::<usize>() / block_values * block_bytes
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> [u8; N] {
        self.0.split_off(..N).unwrap().try_into().unwrap()
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes())
    }

    fn size(&mut self) -> usize {
        u64::from_le_bytes(self.bytes()) as usize
    }

    fn string(&mut self) -> String {
        let len = self.size();
        String::from_utf8(self.0.split_off(..len).unwrap().to_vec()).unwrap()
    }

    fn value(&mut self, value_type: u32) -> Value {
        match value_type {
            4 => self.u32().into(),
            5 => i32::from_le_bytes(self.bytes()).into(),
            6 => f64::from(f32::from_le_bytes(self.bytes())).into(),
            7 => (self.bytes() != [0]).into(),
            8 => self.string().into(),
            9 => {
                let element_type = self.u32();
                (0..self.size()).map(|_| self.value(element_type)).collect()
            }
            other => panic!("value type {other}"),
        }
    }
}

impl GgufFile {
    pub fn parse(file: &[u8]) -> Self {
        let mut reader = Reader(file);
        assert_eq!(&reader.bytes(), b"GGUF\x03\0\0\0");
        let tensor_count = reader.size();
        let mut metadata = Map::new();
        for _ in 0..reader.size() {
            let key = reader.string();
            let value_type = reader.u32();
            assert!(metadata.insert(key.clone(), reader.value(value_type)).is_none(), "{key} is there twice");
        }

        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.string();
            let mut shape: Vec<_> = (0..reader.u32()).map(|_| reader.size()).collect();
            shape.reverse();
            listed.push((name, shape, reader.u32(), reader.size()));
        }
        let data = &file[(file.len() - reader.0.len()).next_multiple_of(ALIGNMENT)..];
        let mut tensors = BTreeMap::new();
        let mut end = 0;
        for (name, shape, stored_as, offset) in listed {
            assert_eq!(offset, end, "{name}");
            let bytes = data[offset..][..stored_bytes(&shape, stored_as)].to_vec();
            end += bytes.len().next_multiple_of(ALIGNMENT);
            tensors.insert(name, GgufTensor { shape, stored_as, bytes });
        }
        assert_eq!((end, tensors.len()), (data.len(), tensor_count));
        Self { metadata, tensors }
    }
}
