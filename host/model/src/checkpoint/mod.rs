//! Files of tensors, read with `pread`: mapped pages would count as resident.

mod delta;
mod pytorch;
mod safetensors;
mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;

use fthost_backend::{Buf, DType, Device};
use fthost_files::{Folder, InputFile};
use fthost_protocol::{Bytes, Error, Result};
use serde::Deserialize;

pub(crate) use self::delta::Delta;
pub use self::safetensors::{write_header, write_tensors};
pub use self::tensor::Tensor;
use crate::bad_model;

/// The names of a model's weights in each format, the better first: in one file, and as an index of shards.
pub const WEIGHT_FILES: [[&str; 2]; 2] =
    [["model.safetensors", "model.safetensors.index.json"], ["pytorch_model.bin", "pytorch_model.bin.index.json"]];

/// The most header text in all of a checkpoint's files together. A model of 400B parameters
/// has a tenth of this.
const MAX_HEADERS: Bytes = Bytes::mib(2);

/// The files that the index called `index` names, or none if there is no such index.
pub fn shard_names(folder: &Folder, index: &str) -> Result<Option<BTreeSet<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(file) = folder.open_if_present(index)? else { return Ok(None) };
    Ok(Some(file.json::<Index>("bad-model")?.weight_map.into_values().collect()))
}

struct Entry {
    offset: u64,
    /// Or why it cannot be read.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
}

struct Header {
    len: u64,
    entries: Vec<(String, Entry)>,
}

/// The headers of one or more files, and the open files behind them.
pub struct Checkpoint {
    /// How messages name the whole.
    pub(crate) name: String,
    files: Vec<InputFile>,
    /// Each with the index of its file.
    entries: BTreeMap<String, (usize, Entry)>,
}

impl Checkpoint {
    /// The error is "not found" if no format has all of its files.
    pub fn of_model(folder: &Folder) -> Result<Self> {
        let mut incomplete = None;
        for [single, index] in WEIGHT_FILES {
            let files = match folder.open_if_present(single)? {
                Some(file) => Ok(vec![file]),
                None => match shard_names(folder, index)? {
                    Some(names) => names.iter().map(|name| folder.open(name)).collect(),
                    None => continue,
                },
            };
            match files {
                Err(error) if error.is_not_found() => incomplete = incomplete.or(Some(error)),
                files => return Self::of_files(folder.to_string(), files?),
            }
        }
        let expected = WEIGHT_FILES.as_flattened().join(", ");
        let none = || Error::invalid("not-found", format!("{folder}: has no weights: expected one of {expected}"));
        Err(incomplete.unwrap_or_else(none))
    }

    pub fn of_file(file: InputFile) -> Result<Self> {
        Self::of_files(file.name.clone(), vec![file])
    }

    fn of_files(name: String, files: Vec<InputFile>) -> Result<Self> {
        let (mut entries, mut room) = (BTreeMap::new(), MAX_HEADERS.0);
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
        let dtype = entry.dtype.clone().map_err(wrong)?;
        if entry.shape != shape {
            return Err(wrong(format!("has shape {:?}; the config makes it {shape:?}", entry.shape)));
        }
        Ok(Tensor { name, file, offset: entry.offset, dtype, elements: shape.iter().product(), deltas: Vec::new() })
    }
}

/// The error is the cause, in words.
fn read_header(input: &InputFile, room: u64) -> Result<Header, String> {
    let mut prefix = [0; 8];
    if input.file.read_exact_at(&mut prefix, 0).is_ok() && &prefix == b"version " {
        Err("is a Git LFS pointer, not the weights; run `git lfs pull`".to_owned())
    } else if input.name.ends_with(".bin") {
        pytorch::read_header(input, room)
    } else {
        safetensors::read_header(input, room)
    }
}
