//! Exports a model as GGUF, version 3, for llama.cpp.
//!
//! `architectures` turns a model into a [`Description`]: the file's metadata, and where the values of each of its
//! tensors come from. `mix` then picks the tensors' types. Nothing is read until the file is written, a chunk at a
//! time. candle's writer wants every tensor in memory, so only its quantizers are used.

mod architectures;
mod description;
mod header;
mod mix;
mod mxfp4;
mod rope;
mod selection;
mod tensor;
mod tensor_type;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use fthost_types::Result;

use self::description::Description;
use self::header::ALIGNMENT;
pub use self::header::GgufValue;
pub use self::mix::GgufFormat;
use self::tensor::GgufTensor;
use self::tensor_type::TensorType;
use crate::base::BaseModel;

/// A GGUF file that is ready to be written.
pub struct Gguf<'a> {
    model: &'a BaseModel,
    /// The file's metadata. The caller adds that of the tokenizer.
    pub metadata: Vec<(String, GgufValue)>,
    tensors: Vec<(GgufTensor, TensorType)>,
    /// Notices of what llama.cpp will compute differently.
    pub caveats: Vec<String>,
}

impl<'a> Gguf<'a> {
    /// Refuses a model that llama.cpp cannot compute. It needs the model's weight files only to be written.
    pub fn new(model: &'a BaseModel, format: GgufFormat) -> Result<Self> {
        let description = architectures::describe(model)?;
        let types = mix::tensor_types(&description, format);
        let Description { architecture, metadata: own_metadata, tensors, caveats, .. } = description;

        let mut metadata = vec![
            ("general.architecture".to_owned(), GgufValue::String(architecture.to_owned())),
            ("general.file_type".to_owned(), GgufValue::U32(format.file_type())),
            ("general.quantization_version".to_owned(), GgufValue::U32(2)),
        ];
        for (key, value) in own_metadata {
            metadata.push((format!("{architecture}.{key}"), value));
        }
        Ok(Self { model, metadata, tensors: tensors.into_iter().zip(types).collect(), caveats })
    }

    /// The size of the tensors, without the header.
    pub fn bytes(&self) -> usize {
        self.tensors.iter().map(|(tensor, stored_as)| stored_as.bytes(&tensor.shape)).sum()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&header::encode(&self.metadata, &self.tensors))?;
        for (tensor, stored_as) in &self.tensors {
            tensor.write(self.model, *stored_as, out)?;
            let bytes = stored_as.bytes(&tensor.shape);
            out.write_all(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?;
        }
        Ok(())
    }
}
