//! Weights on a device, and how they get there.

use std::collections::BTreeSet;
use std::hash::Hasher;

use fthost_backend::{Buf, DType, Device, Quantization};
use fthost_types::{Offload, Result};
use twox_hash::XxHash3_64;

use crate::{BaseModel, LinearId, TensorFiles, Weight, device_error};

/// How a model is held on its device.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub activations: DType,
    /// Of the layers' matrices. The embeddings and the head stay exact.
    pub quantization: Option<Quantization>,
    pub offload: Offload,
}

/// A linear layer that may take LoRA.
pub(crate) struct LinearInfo {
    pub id: LinearId,
    pub name: String,
    pub shape: [usize; 2], // [out, in]
}

/// Moves frozen weights from a checkpoint into the arena.
pub(crate) struct Loader<'a> {
    pub device: &'a mut Device,
    model: &'a BaseModel,
    pub storage: Storage,
    pub parameters: u64,
    pub unused: BTreeSet<&'a str>,
    pub linears: Vec<LinearInfo>,
    pub contents: Vec<(String, Vec<usize>)>,
    /// Of every tensor as it is stored, in the order of loading. Saved runs hold it, so that order must stay.
    pub hash: XxHash3_64,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a mut Device, model: &'a BaseModel, storage: Storage) -> Self {
        // Old checkpoints store RoPE's frequencies, and some store a tied head.
        let tied = model.tie().map(|[head, _]| head);
        let derived = |name: &str| name.ends_with("inv_freq") || tied.as_deref() == Some(name);
        let unused = model.checkpoint.iter().flat_map(TensorFiles::names).filter(|name| !derived(name)).collect();
        Self {
            device,
            model,
            storage,
            parameters: 0,
            unused,
            linears: Vec::new(),
            contents: Vec::new(),
            hash: XxHash3_64::new(),
        }
    }

    /// Numbers a linear layer that may take LoRA. Dropout salts and saved runs depend on the order of these calls.
    pub fn register_linear(&mut self, name: &str, shape: [usize; 2]) -> LinearId {
        let id = LinearId(self.linears.len());
        self.linears.push(LinearInfo { id, name: name.to_owned(), shape });
        id
    }

    /// Kept as stored, unless products are in bf16.
    pub fn exact_matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let dtype = (self.storage.activations == DType::Bf16).then_some(DType::Bf16);
        Ok(Weight { value: self.load(name, &shape, shape, dtype, false)?, grad: None })
    }

    /// Quantized, if that is asked for.
    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let Some(kind) = self.storage.quantization else { return self.exact_matrix(name, shape) };
        Ok(Weight { value: self.load(name, &shape, shape, Some(DType::Quantized(kind)), false)?, grad: None })
    }

    /// One row of f32.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Buf> {
        self.load(name, &[len], [1, len], Some(DType::F32), false)
    }

    /// The weight of a depthwise convolution, as `[taps, channels]` of f32.
    pub fn taps(&mut self, name: &str, channels: usize, taps: usize) -> Result<Buf> {
        self.load(name, &[channels, 1, taps], [taps, channels], Some(DType::F32), true)
    }

    /// One row of f32 that is no parameter.
    pub fn constant(&mut self, values: &[f32]) -> Result<Buf> {
        let buf = self.device.frozen([1, values.len()], DType::F32).map_err(device_error)?;
        self.device.write(buf, values).map_err(device_error)?;
        Ok(buf)
    }

    fn load(
        &mut self,
        name: &str,
        stored: &[usize],
        shape: [usize; 2],
        dtype: Option<DType>,
        transpose: bool,
    ) -> Result<Buf> {
        let tensor = self.model.tensor(name, stored)?;
        self.contents.push((name.to_owned(), stored.to_vec()));
        let stored_as = tensor.as_ref().map_or(self.model.spec.dtype, |tensor| self.model.kept_as(tensor));
        let buf = self.device.frozen(shape, dtype.unwrap_or(stored_as)).map_err(device_error)?;
        let hash_sink = &mut |bytes: &[u8]| self.hash.write(bytes);
        match tensor {
            Some(tensor) if transpose => tensor.upload_transposed(self.device, buf, hash_sink)?,
            Some(tensor) => tensor.upload(self.device, buf, hash_sink)?,
            None => {}
        }
        self.parameters += buf.elements() as u64;
        self.unused.remove(name);
        Ok(buf)
    }
}
