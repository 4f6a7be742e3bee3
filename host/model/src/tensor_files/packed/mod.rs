//! Tensors that are stored quantized, as codes with scales beside them.
//!
//! Each format only rearranges its bytes into the backend's groups. The backend's decoder then gives their values, so
//! that an export and a run cannot disagree.

mod bitsandbytes;
mod fp8;
mod mxfp4;

use std::io;

use fthost_backend::{DType, Quantization, Rounding};
use fthost_files::InputFile;

use self::bitsandbytes::Nf4Tensor;
use self::fp8::Fp8Tensor;
pub(super) use self::mxfp4::Mxfp4Tensor;
use super::raw::{FloatTensor, RawTensor};
use super::table::{Piece, Role};
use super::tensor::HashSink;
use crate::stored_quantization::Format;

/// What to do about a tensor whose pieces do not fit together.
const REMEDY: &str = "download the model again, or take the 16-bit model and set quantization_bit";

/// The result of opening a tensor. An error is a phrase to follow the tensor's name.
type Opened<T> = Result<T, String>;

/// The stored tensors that make up one tensor of the model. There is at least one.
#[derive(Clone, Copy)]
pub(super) struct Pieces<'a> {
    pub name: &'a str,
    pub files: &'a [InputFile],
    pub pieces: &'a [Piece],
}

impl<'a> Pieces<'a> {
    /// The file that messages about the tensor name.
    pub fn file(self) -> &'a InputFile {
        &self.files[self.find(Role::Main).unwrap_or(&self.pieces[0]).file as usize]
    }

    pub fn find(self, role: Role) -> Option<&'a Piece> {
        self.pieces.iter().find(|piece| piece.role == role)
    }

    /// Names a piece that only a quantized tensor has, if there is one.
    pub fn sign_of_quantization(self) -> Option<String> {
        let piece = self.pieces.iter().find(|piece| ![Role::Main, Role::ActivationScale].contains(&piece.role))?;
        Some(piece.role.stored_name(self.name))
    }

    pub fn raw(self, role: Role) -> Opened<RawTensor<'a>> {
        let Some(Piece { form, offset, file, .. }) = self.find(role) else {
            return Err(match role {
                Role::Main => "is missing".to_owned(),
                _ => format!("is quantized, but {} is missing; {REMEDY}", role.stored_name(self.name)),
            });
        };
        let dtype = form.dtype.clone().map_err(|name| format!("is {name}; save the model again as safetensors"))?;
        let file = &self.files[*file as usize];
        Ok(RawTensor { name: self.name, shape: &form.shape, file, dtype, offset: *offset, axes: form.axes.as_deref() })
    }

    /// Finds a piece that must be `count` floats.
    fn floats(self, role: Role, count: usize) -> Opened<FloatTensor<'a>> {
        let floats = FloatTensor::new(self.raw(role)?).ok().filter(|floats| floats.raw.elements() == count);
        floats.ok_or_else(|| self.mismatch(role, &format!("{count} floats")))
    }

    /// Finds a piece that must be `count` contiguous bytes, whatever its type.
    fn bytes(self, role: Role, count: usize) -> Opened<RawTensor<'a>> {
        let raw = Some(self.raw(role)?).filter(|raw| raw.bytes() == count && raw.axes.is_none());
        raw.ok_or_else(|| self.mismatch(role, &format!("{count} contiguous bytes")))
    }

    /// Says that a piece is not what was `expected`.
    fn mismatch(self, role: Role, expected: &str) -> String {
        let found = match self.raw(role) {
            Ok(raw) => format!("{} is {} of shape {:?}", role.stored_name(self.name), raw.dtype, raw.shape),
            Err(phrase) => return phrase,
        };
        format!("is quantized, but its parts do not fit together: {found}; expected {expected}; {REMEDY}")
    }
}

/// Reports a stored code or scale that stands for no number.
fn not_a_number(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("has {what} that is not a finite number; {REMEDY}"))
}

/// Writes f32 scales to the start of a group's scales.
fn write_scales(scales: &[f32], into: &mut [u8]) -> io::Result<()> {
    if !scales.iter().all(|scale| scale.is_finite()) {
        return Err(not_a_number("a scale"));
    }
    into[..size_of_val(scales)].copy_from_slice(bytemuck::cast_slice(scales));
    Ok(())
}

enum Codes<'a> {
    Nf4(Nf4Tensor<'a>),
    Fp8(Fp8Tensor<'a>),
    Mxfp4(Mxfp4Tensor<'a>),
}

/// A quantized tensor in open files.
pub(super) struct PackedTensor<'a> {
    codes: Codes<'a>,
    /// The shape of its values, in the order of their codes. It has at least two axes.
    pub shape: Vec<usize>,
}

impl<'a> PackedTensor<'a> {
    /// Checks that the pieces are those of `format`, and that they fit together.
    pub fn open(pieces: Pieces<'a>, format: Format) -> Opened<Self> {
        let (codes, shape) = match format {
            Format::Bitsandbytes { .. } => Nf4Tensor::open(pieces).map(|(nf4, shape)| (Codes::Nf4(nf4), shape))?,
            Format::Fp8 { block } => Fp8Tensor::open(pieces, block).map(|(fp8, shape)| (Codes::Fp8(fp8), shape))?,
            Format::Mxfp4 => Mxfp4Tensor::open(pieces).map(|(mxfp4, shape)| (Codes::Mxfp4(mxfp4), shape))?,
        };
        Ok(Self { codes, shape })
    }

    pub fn kind(&self) -> Quantization {
        match &self.codes {
            Codes::Nf4(nf4) => nf4.kind(),
            Codes::Fp8(fp8) => fp8.kind(),
            Codes::Mxfp4(_) => Quantization::Mxfp4,
        }
    }

    /// The narrowest type that holds the values exactly.
    pub fn dtype(&self) -> DType {
        match self.kind().rounding() {
            Rounding::Bf16 => DType::Bf16,
            Rounding::F16 => DType::F16,
            Rounding::F32 if self.as_mxfp4().is_some() => DType::Bf16,
            Rounding::F32 => DType::F32,
        }
    }

    pub fn as_mxfp4(&self) -> Option<&Mxfp4Tensor<'a>> {
        match &self.codes {
            Codes::Mxfp4(mxfp4) => Some(mxfp4),
            _ => None,
        }
    }

    /// The shape of each of the tensor's matrices.
    pub fn matrix_shape(&self) -> [usize; 2] {
        *self.shape.last_chunk().expect("every format checks that there are two axes")
    }

    /// Swaps the last two axes if the tensor stays quantized that way, and tells whether it did.
    pub fn try_transpose(&mut self) -> bool {
        let Codes::Fp8(fp8) = &mut self.codes else { return false };
        fp8.transpose();
        let axes = self.shape.len();
        self.shape.swap(axes - 2, axes - 1);
        true
    }

    /// Fills `group` with the `index`-th group. `hash_sink` sees its codes and its scales, without their padding.
    pub fn read_group(&self, index: usize, group: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        group.fill(0);
        let [_, cols] = self.matrix_shape();
        let (codes, scales) = self.kind().split_group(group, cols);
        match &self.codes {
            Codes::Nf4(nf4) => nf4.read_group(index, codes, scales, hash_sink),
            Codes::Fp8(fp8) => fp8.read_row(index, &mut codes[..cols], scales, hash_sink),
            Codes::Mxfp4(mxfp4) => mxfp4.read_row(index, codes, scales, hash_sink),
        }
    }

    /// Fills `into` with the dequantized values from `first` on.
    pub fn read_values(&self, mut first: usize, mut into: &mut [f32]) -> io::Result<()> {
        let kind = self.kind();
        let [_, cols] = self.matrix_shape();
        let group_values = kind.group_values(cols);
        let mut group = vec![0; kind.group_bytes(cols)];
        while !into.is_empty() {
            self.read_group(first / group_values, &mut group, &mut |_| {})?;
            let skipped = first % group_values;
            let (now, later) = into.split_at_mut(into.len().min(group_values - skipped));
            kind.decode(&group, cols, skipped, now);
            first += now.len();
            into = later;
        }
        Ok(())
    }
}
