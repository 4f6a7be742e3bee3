//! Tests that fusing q, k and v into one product changes nothing but rounding.

use std::io::Write;

use fthost_backend::{Buf, Cpu, DType, Device, Kernels, Layout, Quantization};
use fthost_files::Files;
use fthost_types::{Grants, Offload};
use rand_mt::Mt;

use super::{Linear, LinearContext};
use crate::hybrid_tests::{draw, relative_error};
use crate::loader::{Loader, WeightSource};
use crate::{LoraWeights, ParamBindings, Storage, Tensor, TensorFiles, Weight, write_header};

const NAMES: [&str; 3] = ["q", "k", "v"];
const INPUTS: usize = 128;
const TOKENS: usize = 5;

impl WeightSource for TensorFiles {
    fn find(&self, name: &str, shape: &[usize]) -> fthost_types::Result<Option<Tensor<'_>>> {
        self.tensor(name, shape).map(Some)
    }

    fn default_dtype(&self, _: Option<&Tensor>) -> DType {
        DType::F32
    }
}

/// Writes a random matrix and bias for each module. Their magnitudes differ, as double quantization's means then do.
fn weight_file(widths: [usize; 3]) -> TensorFiles {
    let mut tensors = Vec::new();
    for (name, width) in NAMES.iter().zip(widths) {
        tensors.push((format!("layer.{name}.weight"), vec![width, INPUTS]));
        tensors.push((format!("layer.{name}.bias"), vec![width]));
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write_header(tensors.iter().map(|(name, shape)| (name.as_str(), shape.clone(), DType::F32)), &mut file).unwrap();
    let mut random = Mt::new(1);
    for (index, (_, shape)) in tensors.iter().enumerate() {
        let values = draw(&mut random, shape.iter().product(), 0.1 * (1 + index) as f32);
        file.write_all(bytemuck::cast_slice(&values)).unwrap();
    }
    TensorFiles::of_file(Files::new(Grants::Everything).open(file.path()).unwrap()).unwrap()
}

/// The rank and the scale of each module's LoRA. A rank of zero means that the module has none.
type LoraShapes = [(usize, f32); 3];

#[derive(Clone, Copy)]
struct Setup {
    widths: [usize; 3],
    quantization: Option<Quantization>,
    loras: LoraShapes,
    dropout: f32,
}

/// Runs a forward and a backward through the three modules, which `groups` shares out among linear layers. It returns
/// y, dx and LoRA's gradients, and the hash of the weights.
fn run(setup: Setup, groups: &[std::ops::Range<usize>]) -> (Vec<Vec<f32>>, u64) {
    let layout = Layout { frozen: 1 << 20, stack: 1 << 20, offload: 0 };
    let device: &mut Device = &mut Cpu::device(layout, 1, Kernels::fastest()).unwrap();
    let files = weight_file(setup.widths);
    let storage = Storage { activations: DType::F32, quantization: setup.quantization, offload: Offload::None };
    let mut loader = Loader::new(device, &files, storage);
    let mut linears = Vec::new();
    for group in groups {
        let widths = &setup.widths[group.clone()];
        linears
            .push(Linear::load_projections(&mut loader, "layer", &NAMES[group.clone()], INPUTS, widths, true).unwrap());
    }
    let Loader { linears: modules, hash, .. } = loader;

    let mut random = Mt::new(2);
    let mut push_random = |device: &mut Device, shape| -> Buf {
        let buf = device.push(shape, DType::F32).unwrap();
        device.write(buf, &draw(&mut random, buf.elements(), 0.5)).unwrap();
        buf
    };
    // The gradients of the As lie together, as they do in the engine's table.
    let a_grads = device.push_zeroed([setup.loras.iter().map(|(rank, _)| rank).sum(), INPUTS], DType::F32).unwrap();
    let mut grads = vec![a_grads];
    let mut loras = Vec::new();
    let mut first_rank = 0;
    for (salt, (module, (rank, scale))) in (0..).zip(modules.iter().zip(setup.loras)) {
        if rank == 0 {
            continue;
        }
        let b_grad = device.push_zeroed([module.shape[0], rank], DType::F32).unwrap();
        let a_grad = a_grads.slice(first_rank..first_rank + rank);
        let a = Weight { value: push_random(device, a_grad.shape()), grad: Some(a_grad) };
        let b = Weight { value: push_random(device, b_grad.shape()), grad: Some(b_grad) };
        loras.push((module.id, LoraWeights { a, b, magnitude: None, scale, dropout: setup.dropout, salt }));
        grads.push(b_grad);
        first_rank += rank;
    }
    let params = ParamBindings::push_lora(device, &loras, DType::F32).unwrap();
    let seeds = device.push_ids(&[3, 1, 4, 15, 9], 1).unwrap();
    let context = LinearContext { params: &params, dropout_seeds: Some(seeds) };

    let outputs = setup.widths.iter().sum();
    let [x, dx] = [(); 2].map(|()| push_random(device, [TOKENS, INPUTS]));
    let [y, dy] = [(); 2].map(|()| push_random(device, [TOKENS, outputs]));
    let total_dx = device.push_zeroed(x.shape(), DType::F32).unwrap();
    let mut start = 0;
    for linear in &linears {
        let columns = start..start + linear.outputs();
        let low = linear.push_low(device, context, TOKENS).unwrap();
        linear.forward(device, x, context, &[y.columns(columns.clone())], low).unwrap();
        linear.backward(device, x, context, &[dy.columns(columns.clone())], low, Some(dx)).unwrap();
        device.add(total_dx, dx).unwrap();
        start = columns.end;
    }
    let results = [y, total_dx].into_iter().chain(grads).map(|buf| device.read(buf).unwrap()).collect();
    (results, std::hash::Hasher::finish(&hash))
}

#[test]
fn fused_projections_compute_what_separate_ones_do() {
    let all_alike = [(4, 2.0); 3];
    let without_k = [(4, 2.0), (0, 0.0), (4, 2.0)];
    let all_different = [(3, 2.0), (8, 0.5), (1, 0.5)];
    // Only the first widths make whole groups of NF4, and so one stacked matrix.
    for widths in [[256, 128, 128], [40, 8, 8]] {
        for quantization in [None, Some(Quantization::Int8), Some(Quantization::Nf4Double)] {
            for (loras, dropout) in [(all_alike, 0.0), (without_k, 0.0), (all_different, 0.0), (all_alike, 0.3)] {
                let setup = Setup { widths, quantization, loras, dropout };
                let (fused, fused_hash) = run(setup, std::slice::from_ref(&(0..3)));
                let (separate, separate_hash) = run(setup, &[0..1, 1..2, 2..3]);
                assert_eq!(fused_hash, separate_hash);
                for (index, (fused, separate)) in fused.iter().zip(&separate).enumerate() {
                    let error = relative_error(fused, separate);
                    assert!(error < 1e-6, "{widths:?}, {quantization:?}, {loras:?}: result {index} is off by {error}");
                }
            }
        }
    }
}
