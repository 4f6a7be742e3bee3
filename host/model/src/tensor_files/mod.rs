//! Files of tensors, such as a model's or an adapter's weights, in the formats of safetensors and PyTorch.
//!
//! They are read with `pread`, because mapped pages would count as resident memory.

mod header;
mod layout;
mod locate;
mod lora_delta;
mod named_buf;
mod packed;
mod pickle;
mod pytorch;
mod raw;
mod safetensors;
mod source;
mod table;
mod tensor;
#[cfg(test)]
mod tests;
mod transposer;
mod upload;

use fthost_backend::Device;
use fthost_files::{Folder, InputFile};
use fthost_types::{Error, Result};

use self::header::{EntrySink, MAX_HEADERS};
use self::layout::Element;
pub use self::locate::{WEIGHT_FILES, WEIGHTS_KEY, shard_names, variant_of};
pub(crate) use self::lora_delta::LoraDelta;
pub use self::named_buf::NamedBuf;
use self::packed::{PackedTensor, Pieces};
use self::raw::FloatTensor;
pub use self::raw::RawTensor;
pub use self::safetensors::{StoredType, TensorHeader, write_header, write_stored_header, write_tensors};
use self::source::Source;
use self::table::{Role, Table};
pub use self::tensor::Tensor;
pub(crate) use self::transposer::BAND_ELEMENTS;
use crate::error::bad_model;
use crate::stored_quantization::{Format, UNSUPPORTED_REMEDY};

/// The headers of one or more files, and the open files behind them.
///
/// A quantized tensor counts as one, under the name that it would have unquantized, however many it is stored as.
pub struct TensorFiles {
    /// The name by which messages refer to these files together.
    pub(crate) name: String,
    files: Vec<InputFile>,
    table: Table,
    /// The format of the quantized tensors, as the model's config names it. Without one, they are refused.
    pub(crate) format: Option<Format>,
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
        let mut table = Table::default();
        let mut max_header_bytes = MAX_HEADERS.0;
        for (index, file) in (0..).zip(&files) {
            let header_bytes = read_header(file, max_header_bytes, &mut |name, entry| table.insert(name, index, entry))
                .map_err(|cause| bad_model(format!("{}: {cause}", file.name)))?;
            max_header_bytes = max_header_bytes.saturating_sub(header_bytes);
        }
        Ok(Self { name, files, table, format: None })
    }

    /// Refuses a tensor that is missing or misshapen.
    pub fn check(&self, tensors: &[NamedBuf]) -> Result<()> {
        for NamedBuf { name, shape, .. } in tensors {
            self.tensor(name, shape)?;
        }
        Ok(())
    }

    /// Fills each buffer from the tensor of its name. If [`Self::check`] refuses any, it fills none.
    pub fn upload(&self, device: &mut Device, tensors: &[NamedBuf]) -> Result<()> {
        self.check(tensors)?;
        for NamedBuf { name, shape, buf } in tensors {
            self.tensor(name, shape)?.upload(device, *buf, &mut |_| {})?;
        }
        Ok(())
    }

    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.table.tensors.keys().map(AsRef::as_ref)
    }

    /// Gives the tensor `from` the name `to`, unless another has that name already.
    pub(crate) fn rename(&mut self, from: &str, to: &str) {
        if !self.contains(to)
            && let Some(pieces) = self.table.tensors.remove(from)
        {
            self.table.tensors.insert(to.into(), pieces);
        }
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.table.tensors.contains_key(name)
    }

    /// Whether the tensor `name` is stored as codes with scales.
    pub(crate) fn is_quantized(&self, name: &str) -> bool {
        self.pieces(name).is_ok_and(|pieces| pieces.sign_of_quantization().is_some())
    }

    /// The shape of the values of the tensor `name`, whether it is quantized or not.
    pub(crate) fn shape(&self, name: &str) -> Result<Vec<usize>> {
        match self.pieces(name)?.find(Role::Main) {
            Some(piece) if !self.is_quantized(name) => Ok(piece.form.shape.clone()),
            _ => Ok(self.open(name)?.1),
        }
    }

    fn pieces(&self, name: &str) -> Result<Pieces<'_>> {
        let found = self.table.tensors.get_key_value(name);
        let (name, pieces) = found.ok_or_else(|| bad_model(format!("{}: tensor {name} is missing", self.name)))?;
        Ok(Pieces { name, files: &self.files, pieces })
    }

    /// Finds the tensor `name` in order to copy it. It may have any type and any shape.
    pub(crate) fn raw_tensor(&self, name: &str) -> Result<RawTensor<'_>> {
        let pieces = self.pieces(name)?;
        pieces.raw(Role::Main).map_err(|found| wrong_tensor(pieces, &found))
    }

    /// Finds the tensor `name`, which must be of floats or quantized, and must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        let (tensor, found) = self.open(name)?;
        if found != shape {
            let found = format!("has shape {found:?}; the config makes it {shape:?}");
            return Err(wrong_tensor(self.pieces(name)?, &found));
        }
        Ok(tensor)
    }

    /// Finds the tensor `name`, and the shape of its values.
    fn open(&self, name: &str) -> Result<(Tensor<'_>, Vec<usize>)> {
        let pieces = self.pieces(name)?;
        let tensor = |source, dtype, shape: &[usize]| {
            let elements = shape.iter().product();
            Tensor { name: pieces.name, file: pieces.file(), source, dtype, elements, deltas: Vec::new() }
        };
        let wrong = |found: String| wrong_tensor(pieces, &found);
        let Some(format) = self.format_of(pieces).map_err(wrong)? else {
            let floats = pieces.raw(Role::Main).and_then(FloatTensor::new).map_err(wrong)?;
            let shape = floats.raw.shape;
            return Ok((tensor(Source::Floats(floats), floats.element.dtype(), shape), shape.to_vec()));
        };
        let packed = PackedTensor::open(pieces, format).map_err(wrong)?;
        let dtype = packed.dtype();
        let matrix_shape = packed.matrix_shape();
        let mut shape = packed.shape.clone();
        let tensor = tensor(Source::Packed(Box::new(packed)), dtype, &shape);
        if format != Format::Mxfp4 {
            return Ok((tensor, shape));
        }
        // MXFP4 has the outputs of an expert before its inputs, and the unquantized tensor has its inputs first.
        shape.swap(1, 2);
        Ok((tensor.transposed(matrix_shape), shape))
    }

    /// Returns the format in which a tensor is quantized, if it is. An error is a phrase to follow the tensor's name.
    fn format_of(&self, pieces: Pieces) -> Result<Option<Format>, String> {
        // Without its scale, a quantized matrix would be loaded with the wrong values.
        let other_scale = format!("{}_scale", pieces.name);
        if self.contains(&other_scale) {
            return Err(format!("is quantized, with its scale in {other_scale}; {UNSUPPORTED_REMEDY}"));
        }
        if let Some(piece) = pieces.sign_of_quantization() {
            let found = format!("is quantized, as {piece} shows, but no quantization_config says how");
            let remedy = format!("restore the config.json that came with it, or {UNSUPPORTED_REMEDY}");
            return self.format.map(Some).ok_or_else(|| format!("{found}; {remedy}"));
        }
        // Codes that have lost all of their scales are reported as such.
        let element = Element::of(pieces.raw(Role::Main)?.dtype);
        Ok(self.format.filter(|format| match format {
            Format::Bitsandbytes { .. } => element.is_none(),
            Format::Fp8 { .. } => matches!(element, Some(Element::F8E4M3 | Element::F8E5M2)),
            Format::Mxfp4 => false,
        }))
    }
}

/// Reports a fault of a tensor. `found` is a phrase to follow its name.
fn wrong_tensor(pieces: Pieces, found: &str) -> Error {
    bad_model(format!("{}: tensor {} {found}", pieces.file().name, pieces.name))
}

/// Reads a header in the format that the file's extension names, and returns its size in bytes. An error is a phrase to
/// follow the file's name.
fn read_header(input: &InputFile, max_header_bytes: u64, sink: EntrySink) -> Result<u64, String> {
    if [".bin", ".pt", ".pth"].iter().any(|extension| input.name.ends_with(extension)) {
        pytorch::read_header(input, max_header_bytes, sink)
    } else {
        safetensors::read_header(input, max_header_bytes, sink)
    }
}
