//! Files of tensors, such as a model's or an adapter's weights, in the formats of safetensors and PyTorch.
//!
//! They are read with `pread`, because mapped pages would count as resident memory.

mod header;
mod layout;
mod locate;
mod pickle;
mod pytorch;
mod raw;
mod safetensors;
mod tensor;
mod upload;

use std::collections::BTreeMap;

use fthost_backend::{Buf, Device};
use fthost_files::{Folder, InputFile};
use fthost_types::Result;

use self::header::{Entry, Header, MAX_HEADERS};
pub use self::locate::{WEIGHT_FILES, WEIGHTS_KEY, shard_names, variant_of};
pub use self::raw::RawTensor;
pub use self::safetensors::{StoredType, TensorHeader, write_header, write_stored_header, write_tensors};
pub(crate) use self::tensor::LoraDelta;
pub use self::tensor::Tensor;
use crate::error::bad_model;

/// The headers of one or more files, and the open files behind them.
pub struct TensorFiles {
    /// The name by which messages refer to these files together.
    pub(crate) name: String,
    files: Vec<InputFile>,
    /// Each tensor by its name, with the index in `files` of the file that holds it.
    entries: BTreeMap<String, (usize, Entry)>,
}

impl TensorFiles {
    /// Opens the weights in a model's folder. The error is "not found" if no format has all of its files.
    pub fn of_model(folder: &Folder) -> Result<Self> {
        Self::of_files(folder.to_string(), locate::open_weights(folder)?)
    }

    pub fn of_file(file: InputFile) -> Result<Self> {
        Self::of_files(file.name.clone(), vec![file])
    }

    fn of_files(name: String, files: Vec<InputFile>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        let mut max_header_bytes = MAX_HEADERS.0;
        for (index, file) in files.iter().enumerate() {
            let header =
                read_header(file, max_header_bytes).map_err(|cause| bad_model(format!("{}: {cause}", file.name)))?;
            max_header_bytes = max_header_bytes.saturating_sub(header.len);
            entries.extend(header.entries.into_iter().map(|(name, entry)| (name, (index, entry))));
        }
        Ok(Self { name, files, entries })
    }

    /// Refuses a tensor that is missing or misshapen.
    pub fn check(&self, tensors: &[(String, Buf)]) -> Result<()> {
        for (name, buf) in tensors {
            self.tensor(name, &buf.shape())?;
        }
        Ok(())
    }

    /// Fills each buffer from the tensor of its name. If [`Self::check`] refuses any, it fills none.
    pub fn upload(&self, device: &mut Device, tensors: &[(String, Buf)]) -> Result<()> {
        self.check(tensors)?;
        for (name, buf) in tensors {
            self.tensor(name, &buf.shape())?.upload(device, *buf, &mut |_| {})?;
        }
        Ok(())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Gives the tensor `from` the name `to`, unless another has that name already.
    pub(crate) fn rename(&mut self, from: &str, to: &str) {
        if !self.entries.contains_key(to)
            && let Some(entry) = self.entries.remove(from)
        {
            self.entries.insert(to.to_owned(), entry);
        }
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        let (_, entry) = self.entries.get(name)?;
        Some(&entry.shape)
    }

    /// Finds the tensor `name`. Returns that name as it is held here, the tensor's file, and what the header says.
    fn entry(&self, name: &str) -> Result<(&str, &InputFile, &Entry)> {
        let (name, (file, entry)) = self
            .entries
            .get_key_value(name)
            .ok_or_else(|| bad_model(format!("{}: tensor {name} is missing", self.name)))?;
        Ok((name, &self.files[*file], entry))
    }

    /// Finds the tensor `name` in order to copy it. It may have any type and any shape.
    pub(crate) fn raw_tensor(&self, name: &str) -> Result<RawTensor<'_>> {
        let (name, file, entry) = self.entry(name)?;
        let Some(layout) = &entry.raw else {
            let remedy = "save the model again as safetensors";
            return Err(bad_model(format!("{}: tensor {name} cannot be copied to safetensors; {remedy}", file.name)));
        };
        Ok(RawTensor { name, shape: &entry.shape, file, layout })
    }

    /// Finds the tensor `name`, which must be of floats and have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        let (name, file, entry) = self.entry(name)?;
        let wrong = |found: String| bad_model(format!("{}: tensor {name} {found}", file.name));
        let layout = entry.layout.as_ref().map_err(|found| wrong(found.clone()))?;
        if entry.shape != shape {
            return Err(wrong(format!("has shape {:?}; the config makes it {shape:?}", entry.shape)));
        }
        // Without its scale, a quantized matrix would be loaded with the wrong values.
        let mut scales = ["_scale", "_scale_inv"].into_iter().map(|suffix| format!("{name}{suffix}"));
        if let Some(scale) = scales.find(|scale| self.entries.contains_key(scale)) {
            return Err(wrong(format!(
                "is quantized, with its scale in {scale}; take the model's unquantized weights"
            )));
        }
        let dtype = layout.element.dtype();
        Ok(Tensor { name, file, layout, dtype, elements: shape.iter().product(), deltas: Vec::new() })
    }
}

/// Reads a header in the format that the file's extension names. An error is a phrase to follow the file's name.
fn read_header(input: &InputFile, max_header_bytes: u64) -> Result<Header, String> {
    if [".bin", ".pt", ".pth"].iter().any(|extension| input.name.ends_with(extension)) {
        pytorch::read_header(input, max_header_bytes)
    } else {
        safetensors::read_header(input, max_header_bytes)
    }
}
