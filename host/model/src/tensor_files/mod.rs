//! Files of tensors, read with `pread`: mapped pages would count as resident.

mod delta;
mod layout;
mod locate;
mod pickle;
mod pytorch;
mod safetensors;
mod tensor;

use std::collections::BTreeMap;

use fthost_backend::{Buf, Device};
use fthost_files::{Folder, InputFile};
use fthost_types::{Bytes, Result};

pub(crate) use self::delta::LoraDelta;
use self::layout::Layout;
pub use self::locate::{WEIGHT_FILES, WEIGHTS_KEY, shard_names, variant_of};
pub use self::safetensors::{write_header, write_tensors};
pub use self::tensor::Tensor;
use crate::error::bad_model;

/// The most header text in all of a checkpoint's files together. A model of 400B parameters
/// has a tenth of this.
const MAX_HEADERS: Bytes = Bytes::mib(2);

struct Entry {
    /// The error says why the tensor cannot be read.
    layout: Result<Layout, String>,
    shape: Vec<usize>,
}

struct Header {
    len: u64,
    entries: Vec<(String, Entry)>,
}

/// The headers of one or more files, and the open files behind them.
pub struct TensorFiles {
    /// How messages name the whole.
    pub(crate) name: String,
    files: Vec<InputFile>,
    /// Each with the index of its file.
    entries: BTreeMap<String, (usize, Entry)>,
}

impl TensorFiles {
    /// The error is "not found" if no format has all of its files.
    pub fn of_model(folder: &Folder) -> Result<Self> {
        Self::of_files(folder.to_string(), locate::open_weights(folder)?)
    }

    pub fn of_file(file: InputFile) -> Result<Self> {
        Self::of_files(file.name.clone(), vec![file])
    }

    fn of_files(name: String, files: Vec<InputFile>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        let mut room = MAX_HEADERS.0;
        for (index, file) in files.iter().enumerate() {
            let header = read_header(file, room).map_err(|cause| bad_model(format!("{}: {cause}", file.name)))?;
            room = room.saturating_sub(header.len);
            entries.extend(header.entries.into_iter().map(|(name, entry)| (name, (index, entry))));
        }
        Ok(Self { name, files, entries })
    }

    /// Refuses a tensor that is missing or misshapen.
    pub fn check(&self, tensors: &[(String, Buf)]) -> Result<()> {
        tensors.iter().try_for_each(|(name, buf)| self.tensor(name, &buf.shape()).map(drop))
    }

    /// Fills each buffer from the tensor of its name, or none if `check` refuses them.
    pub fn upload(&self, device: &mut Device, tensors: &[(String, Buf)]) -> Result<()> {
        self.check(tensors)?;
        tensors.iter().try_for_each(|(name, buf)| self.tensor(name, &buf.shape())?.upload(device, *buf, &mut |_| {}))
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
        Some(&self.entries.get(name)?.1.shape)
    }

    /// The tensor `name`, which must be of floats and have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        let (name, (file, entry)) = self
            .entries
            .get_key_value(name)
            .ok_or_else(|| bad_model(format!("{}: tensor {name} is missing", self.name)))?;
        let file = &self.files[*file];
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

/// The error is the cause, in words.
fn read_header(input: &InputFile, room: u64) -> Result<Header, String> {
    if [".bin", ".pt", ".pth"].iter().any(|extension| input.name.ends_with(extension)) {
        pytorch::read_header(input, room)
    } else {
        safetensors::read_header(input, room)
    }
}
