//! Holds quantized tensors to the values that their own libraries give them, both when they are read and when they are
//! loaded. `tests/reference/make_prequantized.py` wrote the files.

use std::path::Path;

use fthost_backend::{Buf, Cpu, DType, Device, Kernels, Layout, Quantization, Rounding};
use fthost_files::Files;
use fthost_types::{Grants, Offload, Result};

use super::{Tensor, TensorFiles};
use crate::loader::{Loader, StackedPart, Storage, WeightSource};
use crate::stored_quantization::Format;

const NF4: (&str, Format) = ("nf4", Format::Bitsandbytes { is_double: true });
const FP8: (&str, Format) = ("fp8", Format::Fp8 { block: Some([16, 24]) });
const MXFP4: (&str, Format) = ("mxfp4", Format::Mxfp4);

struct Checkpoint {
    files: TensorFiles,
    /// Without this, the loader quantizes as `quantization_bit` says.
    is_quantized: bool,
}

impl WeightSource for Checkpoint {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor<'_>>> {
        self.files.tensor(name, shape).map(Some)
    }

    fn default_dtype(&self, _: Option<&Tensor>) -> DType {
        DType::F32
    }

    fn is_quantized(&self) -> bool {
        self.is_quantized
    }
}

impl Checkpoint {
    fn open((file, format): (&str, Format)) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/quantized_tensors");
        let file = Files::new(Grants::Everything).open(&folder.join(format!("{file}.safetensors"))).unwrap();
        let files = TensorFiles { format: Some(format), ..TensorFiles::of_file(file).unwrap() };
        Self { files, is_quantized: true }
    }

    /// Returns the shape and the values that the library gives the tensor `name`.
    fn expected(&self, name: &str) -> (Vec<usize>, Vec<f32>) {
        let name = format!("expected.{}", name.trim_start_matches("expected."));
        let shape = self.files.shape(&name).unwrap();
        let tensor = self.files.tensor(&name, &shape).unwrap();
        (shape, tensor.values(0..tensor.elements).unwrap())
    }

    /// Describes the tensor `name` as a part whose rows may be put in reverse order, and returns its expected rows.
    fn part(&self, name: &str, is_transposed: bool, is_reversed: bool) -> (StackedPart, Vec<f32>) {
        let (shape, values) = self.expected(name);
        let [rows, cols] = *shape.last_chunk().unwrap();
        let [outputs, inputs] = if is_transposed { [cols, rows] } else { [rows, cols] };
        let row_order = is_reversed.then(|| (0..outputs).rev().collect::<Vec<_>>());
        let mut expected = Vec::new();
        for matrix in values.chunks(rows * cols) {
            for output in row_order.clone().unwrap_or_else(|| (0..outputs).collect()) {
                let index = |input| if is_transposed { input * cols + output } else { output * cols + input };
                expected.extend((0..inputs).map(|input| matrix[index(input)]));
            }
        }
        (StackedPart { name: name.to_owned(), shape, is_transposed, row_order }, expected)
    }

    /// Loads the parts as one matrix, and returns its type and its values.
    fn load(&self, parts: &[StackedPart], quantization: Option<Quantization>) -> (DType, Vec<f32>) {
        let layout = Layout { frozen: 1 << 20, stack: 1 << 20, offload: 0 };
        let device: &mut Device = &mut Cpu::device(layout, 1, Kernels::fastest()).unwrap();
        let storage = Storage { activations: DType::F32, quantization, offload: Offload::None };
        let matrix = Loader::new(device, self, storage).stacked_matrix(parts).unwrap();
        (matrix.dtype(), as_multiplied(device, matrix))
    }
}

/// Returns the values of `matrix` as a product sees them, by multiplying the identity with it.
fn as_multiplied(device: &mut Device, matrix: Buf) -> Vec<f32> {
    let rows = matrix.rows();
    let ones: Vec<_> = (0..rows * rows).map(|at| if at % (rows + 1) == 0 { 1.0_f32 } else { 0.0 }).collect();
    let identity = device.push([rows, rows], DType::F32).unwrap();
    device.write(identity, &ones).unwrap();
    let product = device.push(matrix.shape(), DType::F32).unwrap();
    device.matmul(product, 1.0, &[(identity.n(), matrix.n())], &[]).unwrap();
    device.read(product).unwrap()
}

fn nf4(is_double: bool, rounding: Rounding) -> DType {
    DType::Quantized(Quantization::StoredNf4 { is_double, rounding })
}

fn fp8(block_log2: u8, rounding: Rounding) -> DType {
    DType::Quantized(Quantization::Fp8 { block_log2, rounding })
}

#[test]
fn any_range_of_a_quantized_tensor_has_exactly_its_librarys_values() {
    let mut count = 0;
    for checkpoint in [NF4, FP8, MXFP4].map(Checkpoint::open) {
        for name in checkpoint.files.names().filter(|name| !name.starts_with("expected.")) {
            let (shape, expected) = checkpoint.expected(name);
            let tensor = checkpoint.files.tensor(name, &shape).unwrap();
            let len = expected.len();
            for range in [0..len, 1..2, len / 3..len - 5, len - 1..len] {
                assert!(tensor.values(range.clone()).unwrap() == expected[range], "{name}");
            }
            count += 1;
        }
    }
    assert_eq!(count, 11);
}

#[test]
fn loaded_tensors_stay_packed_and_keep_their_values() {
    let mxfp4 = DType::Quantized(Quantization::Mxfp4);
    // Each case has the file, the tensors, whether they are transposed and reversed, and the type on the device.
    let cases: [(_, &[&str], _, _); 16] = [
        (NF4, &["double"], [false, false], nf4(true, Rounding::Bf16)),
        (NF4, &["single"], [false, false], nf4(false, Rounding::F16)),
        (NF4, &["in_f32"], [false, false], nf4(true, Rounding::F32)),
        (NF4, &["stored_as_bf16"], [false, false], nf4(true, Rounding::Bf16)),
        (NF4, &["wide_blocks"], [false, false], nf4(false, Rounding::Bf16)),
        (NF4, &["own_levels"], [false, false], nf4(false, Rounding::Bf16)),
        (NF4, &["whole_group", "whole_group"], [false, false], nf4(true, Rounding::Bf16)),
        (FP8, &["f32_scales", "f32_scales"], [false, false], fp8(3, Rounding::F32)),
        (FP8, &["fused_proj"], [false, true], fp8(3, Rounding::Bf16)),
        (FP8, &["fused_proj"], [true, true], fp8(4, Rounding::Bf16)),
        (MXFP4, &["gate_up_proj"], [true, false], mxfp4),
        (MXFP4, &["gate_up_proj"], [true, true], mxfp4),
        // These cannot stay packed: their blocks would be cut, or their kinds differ.
        (NF4, &["double", "double"], [false, false], DType::F32),
        (NF4, &["double"], [false, true], DType::F32),
        (FP8, &["f32_scales", "bf16_scales"], [false, false], DType::F32),
        (MXFP4, &["gate_up_proj"], [false, false], DType::F32),
    ];
    for (file, names, [is_transposed, is_reversed], dtype) in cases {
        let checkpoint = Checkpoint::open(file);
        let (parts, expected): (Vec<_>, Vec<_>) =
            names.iter().map(|name| checkpoint.part(name, is_transposed, is_reversed)).unzip();
        let (found_dtype, values) = checkpoint.load(&parts, Some(Quantization::Int8));
        assert_eq!(found_dtype, dtype, "{names:?}");
        assert!(values == expected.concat(), "{names:?} as {dtype:?}");
    }
}

#[test]
fn float_parts_that_share_a_group_are_quantized_as_one_matrix() {
    let checkpoint = Checkpoint { is_quantized: false, ..Checkpoint::open(FP8) };
    let (parts, values): (Vec<_>, Vec<_>) =
        [false, true].into_iter().map(|is_reversed| checkpoint.part("expected.fused_proj", true, is_reversed)).unzip();
    let kind = Quantization::Nf4Double;
    let mut expected = values.concat();
    let mut group = vec![0; kind.group_bytes(37)];
    kind.encode(&expected, Quantization::share_of_mean(&expected, expected.len()) as f32, &mut group);
    kind.decode(&group, 37, 0, &mut expected);
    assert!(checkpoint.load(&parts, Some(kind)) == (DType::Quantized(kind), expected));
}
