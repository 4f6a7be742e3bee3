//! Moves frozen weights from their files into a device's arena, and records what it loaded.

use std::hash::Hasher;

use fthost_backend::{Buf, DType, Device, Quantization};
use fthost_types::{Offload, Result};
use twox_hash::XxHash3_64;

use crate::error::device_error;
use crate::params::{LinearId, Weight};
use crate::tensor_files::Tensor;

/// How a model is held on its device.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub activations: DType,
    /// The quantization of the layers' matrices. The embeddings and the head stay exact.
    pub quantization: Option<Quantization>,
    pub offload: Offload,
}

/// Where a [`Loader`] finds tensors.
pub(crate) trait WeightSource {
    /// Finds the tensor `name`, which must have this shape. A model without weight files has no tensors.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>>;

    /// The type in which a result of [`Self::find`] is kept, unless the loader asks for another.
    fn default_dtype(&self, tensor: Option<&Tensor>) -> DType;
}

/// A linear layer that may take LoRA.
pub(crate) struct LinearInfo {
    pub id: LinearId,
    pub name: String,
    pub shape: [usize; 2], // [out, in]
}

pub(crate) struct Loader<'a> {
    pub device: &'a mut Device,
    source: &'a dyn WeightSource,
    pub storage: Storage,
    /// The number of values loaded so far.
    pub parameters: u64,
    pub linears: Vec<LinearInfo>,
    /// The name and the stored shape of each tensor loaded so far.
    pub loaded: Vec<(String, Vec<usize>)>,
    /// The hash of all stored bytes, in the order of loading. Checkpoints record it, so the order is fixed.
    pub hash: XxHash3_64,
}

/// The order in which a tensor's elements go into its buffer.
#[derive(Clone, Copy)]
enum ElementOrder {
    AsStored,
    Transposed,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a mut Device, source: &'a dyn WeightSource, storage: Storage) -> Self {
        Self {
            device,
            source,
            storage,
            parameters: 0,
            linears: Vec::new(),
            loaded: Vec::new(),
            hash: XxHash3_64::new(),
        }
    }

    /// Numbers a linear layer that may take LoRA. An adapter's initial values and its dropout masks depend on the
    /// order of these calls, which is that of transformers' modules.
    pub fn register_linear(&mut self, name: &str, shape: [usize; 2]) -> LinearId {
        let id = LinearId(self.linears.len());
        self.linears.push(LinearInfo { id, name: name.to_owned(), shape });
        id
    }

    /// Loads a matrix that is never quantized. It keeps its stored type, unless activations are bf16.
    pub fn unquantized_matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let dtype = (self.storage.activations == DType::Bf16).then_some(DType::Bf16);
        let value = self.load(name, &shape, shape, dtype, ElementOrder::AsStored)?;
        Ok(Weight { value, grad: None })
    }

    /// Loads a matrix of a layer, and quantizes it if the storage asks for that.
    pub fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let Some(kind) = self.storage.quantization else { return self.unquantized_matrix(name, shape) };
        let value = self.load(name, &shape, shape, Some(DType::Quantized(kind)), ElementOrder::AsStored)?;
        Ok(Weight { value, grad: None })
    }

    /// Loads a vector as one row of f32.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Buf> {
        self.load(name, &[len], [1, len], Some(DType::F32), ElementOrder::AsStored)
    }

    /// Loads the weight of a depthwise convolution as `[kernel, channels]` of f32.
    pub fn conv_weight(&mut self, name: &str, channels: usize, kernel: usize) -> Result<Buf> {
        self.load(name, &[channels, 1, kernel], [kernel, channels], Some(DType::F32), ElementOrder::Transposed)
    }

    /// Stores one row of f32 that comes from no file, and is neither counted as parameters nor hashed.
    pub fn constant(&mut self, values: &[f32]) -> Result<Buf> {
        let buf = self.device.frozen([1, values.len()], DType::F32).map_err(device_error)?;
        self.device.write(buf, values).map_err(device_error)?;
        Ok(buf)
    }

    fn load(
        &mut self,
        name: &str,
        stored_shape: &[usize],
        shape: [usize; 2],
        dtype: Option<DType>,
        order: ElementOrder,
    ) -> Result<Buf> {
        let tensor = self.source.find(name, stored_shape)?;
        let dtype = dtype.unwrap_or_else(|| self.source.default_dtype(tensor.as_ref()));
        let buf = self.device.frozen(shape, dtype).map_err(device_error)?;
        if let Some(tensor) = tensor {
            let hash_sink = &mut |bytes: &[u8]| self.hash.write(bytes);
            match order {
                ElementOrder::AsStored => tensor.upload(self.device, buf, hash_sink)?,
                ElementOrder::Transposed => tensor.upload_transposed(self.device, buf, hash_sink)?,
            }
        }
        self.parameters += buf.elements() as u64;
        self.loaded.push((name.to_owned(), stored_shape.to_vec()));
        Ok(buf)
    }
}
