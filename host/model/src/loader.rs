//! Moves frozen weights from their files into a device's arena, and records what it loaded.

mod stacked;

use std::hash::Hasher;

use fthost_backend::{Buf, DType, Device, Quantization};
use fthost_types::{Offload, Result};
use twox_hash::XxHash3_64;

pub(crate) use self::stacked::StackedPart;
use crate::error::device_error;
use crate::params::{LinearId, Weight};
use crate::replacements::ReplaceableModule;
use crate::tensor_files::{Tensor, TensorFiles};

/// How a model is held on its device.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub activations: DType,
    /// The quantization of the layers' matrices. The embeddings and the head stay exact. A checkpoint that is
    /// quantized already keeps its own.
    pub quantization: Option<Quantization>,
    pub offload: Offload,
}

/// Where a [`Loader`] finds tensors.
pub(crate) trait WeightSource {
    /// Finds the tensor `name`, which must have this shape. A model without weight files has no tensors.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>>;

    /// The type in which a result of [`Self::find`] is kept, unless the loader asks for another.
    fn default_dtype(&self, tensor: Option<&Tensor>) -> DType;

    /// The weight files, for a block that chooses between layouts of its tensors.
    fn files(&self) -> Option<&TensorFiles> {
        None
    }

    /// Whether this is a checkpoint that is quantized already.
    fn is_quantized(&self) -> bool {
        false
    }

    /// How the config says that a layer's matrix of `cols` inputs is quantized, for planning without weight files.
    /// `is_fused` says whether the tensor `name` holds all of a layer's experts.
    fn expected_kind(&self, _name: &str, _cols: usize, _is_fused: bool) -> Option<Quantization> {
        None
    }
}

/// The module of a linear layer, such as `model.layers.3.mlp.up_proj`, and the shape of its matrix.
pub(crate) struct MatrixSpec {
    pub name: String,
    pub shape: [usize; 2], // [out, in]
}

/// A module that may take LoRA.
pub(crate) struct LinearInfo {
    pub id: LinearId,
    pub name: String,
    pub shape: [usize; 2], // [out, in]
    /// The module's frozen matrix, whose norms DoRA needs. Routed experts have none here.
    pub matrix: Option<Buf>,
}

pub(crate) struct Loader<'a> {
    pub device: &'a mut Device,
    source: &'a dyn WeightSource,
    pub storage: Storage,
    /// The number of values loaded so far.
    pub parameters: u64,
    pub linears: Vec<LinearInfo>,
    /// The modules whose weights a pass can replace with trained ones.
    pub replaceable: Vec<ReplaceableModule>,
    /// The name and the stored shape of each tensor loaded so far.
    pub loaded: Vec<(String, Vec<usize>)>,
    /// The tensors that the files hold quantized and the device holds as floats, though nothing is merged into them.
    pub dequantized: Vec<String>,
    /// Whether any layer's routed experts are held in a float type.
    pub has_unquantized_experts: bool,
    /// The hash of all stored bytes, in the order of loading. Checkpoints record it, so the order is fixed.
    pub hash: XxHash3_64,
}

/// What happens to a tensor's elements on the way into their buffer, besides a change of type.
#[derive(Clone, Copy)]
enum Conversion {
    AsStored,
    Transposed,
    /// One is added to each element.
    PlusOne,
}

/// Whether a matrix of this type ends where a group does, so that another can follow it in the same buffer.
fn is_whole_groups(dtype: DType, [rows, cols]: [usize; 2]) -> bool {
    match dtype {
        DType::Quantized(kind) => (rows * cols).is_multiple_of(kind.group_values(cols)),
        _ => true,
    }
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a mut Device, source: &'a dyn WeightSource, storage: Storage) -> Self {
        Self {
            device,
            source,
            storage,
            parameters: 0,
            linears: Vec::new(),
            replaceable: Vec::new(),
            loaded: Vec::new(),
            dequantized: Vec::new(),
            has_unquantized_experts: false,
            hash: XxHash3_64::new(),
        }
    }

    /// Records modules that may take LoRA and that one `Linear` computes, and returns its index. An adapter's
    /// initial values and its dropout masks depend on the order of the modules, which is that of transformers.
    pub fn register_linear(&mut self, modules: &[MatrixSpec]) -> usize {
        let linear = self.linears.last().map_or(0, |last| last.id.linear + 1);
        let linear_outputs = modules.iter().map(|module| module.shape[0]).sum();
        let mut first_output = 0;
        for MatrixSpec { name, shape } in modules {
            let id = LinearId::new(linear, linear_outputs, first_output);
            self.linears.push(LinearInfo { id, name: name.clone(), shape: *shape, matrix: None });
            first_output += shape[0];
        }
        linear
    }

    /// The type of a matrix that is never quantized. It keeps its stored type, unless activations are bf16.
    fn unquantized_dtype(&self) -> Option<DType> {
        (self.storage.activations == DType::Bf16).then_some(DType::Bf16)
    }

    /// The type of a layer's matrix of `cols` inputs. `tensor` is what was found under `name`.
    fn matrix_dtype(&self, name: &str, tensor: Option<&Tensor>, cols: usize, is_fused: bool) -> DType {
        let kind = match tensor {
            _ if !self.source.is_quantized() => self.storage.quantization,
            Some(tensor) => tensor.packed_as(),
            None => self.source.expected_kind(name, cols, is_fused),
        };
        kind.map_or_else(|| self.float_dtype(tensor), DType::Quantized)
    }

    /// The type of a matrix that is held as floats.
    fn float_dtype(&self, tensor: Option<&Tensor>) -> DType {
        self.unquantized_dtype().unwrap_or_else(|| self.source.default_dtype(tensor))
    }

    /// Loads a matrix that is never quantized.
    pub fn unquantized_matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let value = self.load(name, &shape, shape, self.unquantized_dtype(), Conversion::AsStored)?;
        Ok(Weight { value, grad: None })
    }

    /// Loads the matrices of modules that have one input, and quantizes them if the storage asks for that. It returns
    /// them stacked into one matrix if they allow it, and otherwise one by one. Their biases become one row of f32.
    pub fn linear_weights(&mut self, modules: &[MatrixSpec], has_bias: bool) -> Result<(Vec<Weight>, Option<Buf>)> {
        let source = self.source;
        let mut tensors = Vec::new();
        let mut layouts = Vec::new();
        for MatrixSpec { name, shape } in modules {
            let name = format!("{name}.weight");
            let tensor = source.find(&name, shape)?;
            layouts.push((*shape, self.matrix_dtype(&name, tensor.as_ref(), shape[1], false)));
            tensors.push(tensor);
        }
        let (parts, matrices) = self.allocate_stacked(&layouts).map_err(device_error)?;
        let outputs = modules.iter().map(|module| module.shape[0]).sum();
        let biases =
            has_bias.then(|| self.device.frozen([outputs, 1], DType::F32)).transpose().map_err(device_error)?;

        let mut first_output = 0;
        for ((MatrixSpec { name, shape }, tensor), matrix) in modules.iter().zip(tensors).zip(matrices) {
            self.fill(&format!("{name}.weight"), shape, tensor, matrix, Conversion::AsStored)?;
            let [rows, _] = *shape;
            if let Some(biases) = biases {
                let name = format!("{name}.bias");
                let bias = biases.slice(first_output..first_output + rows);
                self.fill(&name, &[rows], source.find(&name, &[rows])?, bias, Conversion::AsStored)?;
            }
            first_output += rows;
        }
        let parts = parts.into_iter().map(|value| Weight { value, grad: None }).collect();
        Ok((parts, biases.map(|biases| biases.with_cols(outputs))))
    }

    /// Allocates matrices of one width, and returns the buffers that it allocated and the buffer of each matrix.
    ///
    /// Matrices share one buffer if they have one type. Quantized ones must also be whole groups, because each is
    /// quantized by itself, as bitsandbytes does.
    fn allocate_stacked(&mut self, layouts: &[([usize; 2], DType)]) -> fthost_backend::Result<(Vec<Buf>, Vec<Buf>)> {
        let ([_, cols], dtype) = layouts[0];
        let can_stack =
            |&([rows, _], own_dtype): &([usize; 2], DType)| own_dtype == dtype && is_whole_groups(dtype, [rows, cols]);
        let mut matrices = Vec::new();
        if !layouts.iter().all(can_stack) {
            for &(shape, dtype) in layouts {
                matrices.push(self.device.frozen(shape, dtype)?);
            }
            return Ok((matrices.clone(), matrices));
        }
        let stacked = self.device.frozen([layouts.iter().map(|([rows, _], _)| rows).sum(), cols], dtype)?;
        let mut start = 0;
        for ([rows, _], _) in layouts {
            matrices.push(stacked.slice(start..start + rows));
            start += rows;
        }
        Ok((vec![stacked], matrices))
    }

    /// Loads a vector as one row of f32.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Buf> {
        self.load(name, &[len], [1, len], Some(DType::F32), Conversion::AsStored)
    }

    /// Works like [`Self::vector`], and adds one to each value.
    pub fn vector_plus_one(&mut self, name: &str, len: usize) -> Result<Buf> {
        self.load(name, &[len], [1, len], Some(DType::F32), Conversion::PlusOne)
    }

    /// Loads the weight of a depthwise convolution as `[kernel, channels]` of f32.
    pub fn conv_weight(&mut self, name: &str, channels: usize, kernel: usize) -> Result<Buf> {
        self.load(name, &[channels, 1, kernel], [kernel, channels], Some(DType::F32), Conversion::Transposed)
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
        conversion: Conversion,
    ) -> Result<Buf> {
        let tensor = self.source.find(name, stored_shape)?;
        let dtype = dtype.unwrap_or_else(|| self.source.default_dtype(tensor.as_ref()));
        let buf = self.device.frozen(shape, dtype).map_err(device_error)?;
        self.fill(name, stored_shape, tensor, buf, conversion)?;
        Ok(buf)
    }

    /// Uploads the tensor `name` to `buf`, if the model has weight files, and records it.
    fn fill(
        &mut self,
        name: &str,
        stored_shape: &[usize],
        tensor: Option<Tensor>,
        buf: Buf,
        conversion: Conversion,
    ) -> Result<()> {
        if let Some(tensor) = tensor {
            if tensor.is_stored_quantized() && !tensor.has_deltas() && !matches!(buf.dtype(), DType::Quantized(_)) {
                self.dequantized.push(name.to_owned());
            }
            let hash_sink = &mut |bytes: &[u8]| self.hash.write(bytes);
            match conversion {
                Conversion::AsStored => tensor.upload(self.device, buf, hash_sink)?,
                Conversion::Transposed => tensor.upload_transposed(self.device, buf, hash_sink)?,
                Conversion::PlusOne => tensor.upload_plus_one(self.device, buf, hash_sink)?,
            }
        }
        self.parameters += buf.elements() as u64;
        self.loaded.push((name.to_owned(), stored_shape.to_vec()));
        Ok(())
    }
}
