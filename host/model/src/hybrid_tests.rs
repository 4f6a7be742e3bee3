//! Tests of a model whose layers all differ. It has every kind of mixer, two RoPE tables and a layer without RoPE,
//! attention with and without sinks and norms of q and k, convolutions whose widths are shared between kinds of mixer
//! and are not, and layers with and without an MLP.

use std::collections::BTreeMap;
use std::io::Write;

use fthost_backend::{
    Activation, Buf, Candle, Costs, Cpu, DType, DeltaShape, Device, DryRun, Kernels, Layout, RopeStyle, ScanShape,
};
use fthost_files::Files;
use fthost_types::{Grants, Offload, Strategy};
use rand_mt::Mt;

use crate::blocks::{FeedForwardSpec, HeadSpec, MlpBlockSpec, MlpNames, MlpSpec, NormSpec, RopeSpec};
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, GatedDeltaSpec, Mamba2Spec, MixerSpec, QkNormSpec, ShortConvSpec};
use crate::spec::EmbeddingSpec;
use crate::{
    BaseModel, Batch, CacheSize, DecodeRow, Generation, Label, LinearId, LoraLayout, LoraSpec, LoraWeights, Model,
    ModelSpec, ParamBindings, PrefillRow, RowSeed, SamplingParams, Storage, Targets, TensorFiles, TensorSpec, Weight,
    write_header,
};

const VOCAB: usize = 37;
const HEAD_DIM: usize = 8;
const LAYERS: usize = 10;
const RECOMPUTE_ALL: Strategy =
    Strategy { micro_batch_tokens: 64, kept_layers: 0, mlp_chunk_tokens: 7, loss_chunk_tokens: 5 };
const ROOMY: Layout = Layout { frozen: 1 << 20, stack: 1 << 23, offload: 1 << 20 };

fn norm(name: &'static str) -> NormSpec {
    NormSpec::new(name, 1e-3)
}

fn mlp(intermediate_size: usize) -> FeedForwardSpec {
    let names = MlpNames { gate_up: &["gate_proj", "up_proj"], down: "down_proj" };
    let mlp = MlpSpec { activation: Activation::Silu, intermediate_size, bias: false, names };
    FeedForwardSpec::Mlp(MlpBlockSpec { norm: norm("mlp_norm"), mlp })
}

fn attention(theta: Option<f32>, window: Option<usize>, feed_forward: Option<FeedForwardSpec>) -> LayerSpec {
    let mixer = MixerSpec::Attention(AttentionSpec {
        window,
        sinks: window.is_some().then_some("sinks"),
        qkv_bias: true,
        output_gate: window.is_none(),
        qk_norm: window.is_none().then_some(QkNormSpec { q: norm("q_norm"), k: norm("k_norm") }),
        ..AttentionSpec::plain(
            4,
            2,
            HEAD_DIM,
            AttentionNames { qkv: &["q_proj", "k_proj", "v_proj"], output: "o_proj" },
        )
    });
    let rope = theta.map(|theta| RopeSpec::unscaled(theta, HEAD_DIM, RopeStyle::RotateHalf));
    LayerSpec { mixer_norm: norm("norm"), mixer, rope, feed_forward }
}

fn mamba2(conv_kernel: usize, feed_forward: Option<FeedForwardSpec>) -> LayerSpec {
    let mixer = MixerSpec::Mamba2(Mamba2Spec {
        name: "mixer",
        shape: ScanShape { heads: 4, head_dim: HEAD_DIM, groups: 2, state: 6 },
        conv_kernel,
        time_step_limit: [0.0, f32::INFINITY],
        gated_norm_eps: 1e-3,
        use_bias: false,
        use_conv_bias: conv_kernel == 4,
    });
    LayerSpec { mixer_norm: norm("norm"), mixer, rope: None, feed_forward }
}

fn gated_delta(conv_kernel: usize, feed_forward: Option<FeedForwardSpec>) -> LayerSpec {
    let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 6, value_dim: 5 };
    let mixer = MixerSpec::GatedDelta(GatedDeltaSpec { name: "mixer", shape, conv_kernel, head_norm_eps: 1e-3 });
    LayerSpec { mixer_norm: norm("norm"), mixer, rope: None, feed_forward }
}

fn short_conv(conv_kernel: usize, feed_forward: Option<FeedForwardSpec>) -> LayerSpec {
    let mixer = MixerSpec::ShortConv(ShortConvSpec { name: "mixer", conv_kernel, bias: conv_kernel == 4 });
    LayerSpec { mixer_norm: norm("norm"), mixer, rope: None, feed_forward }
}

fn spec_of(layers: Vec<LayerSpec>) -> ModelSpec {
    let embedding = EmbeddingSpec { name: "model.embed_tokens", vocab_size: VOCAB, hidden_size: 16 };
    let head = HeadSpec { norm: norm("model.norm"), name: "lm_head", is_tied: false };
    ModelSpec::new(embedding, "model.layers", layers, head)
}

/// Draws values uniformly from ±`bound`.
pub(crate) fn draw(random: &mut Mt, count: usize, bound: f32) -> Vec<f32> {
    (0..count).map(|_| ((random.next_u32() >> 8) as f32 / (1 << 23) as f32 - 1.0) * bound).collect()
}

fn with_random_weights(spec: ModelSpec) -> BaseModel {
    let tensors = BaseModel::new(spec.clone(), None).unwrap().contents().unwrap();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write_header(tensors.iter().map(|(name, shape)| (name.as_str(), shape.clone(), DType::F32)), &mut file).unwrap();
    let mut random = Mt::new(1);
    for (name, shape) in &tensors {
        let mut values = draw(&mut random, shape.iter().product(), 0.4);
        if name.ends_with("norm.weight") {
            values.iter_mut().for_each(|value| *value += 1.0);
        }
        file.write_all(bytemuck::cast_slice(&values)).unwrap();
    }
    let files = TensorFiles::of_file(Files::new(Grants::Everything).open(file.path()).unwrap()).unwrap();
    BaseModel::new(spec, Some(files)).unwrap()
}

/// Returns a model that starts with each kind of mixer, since a first layer's backward differs from the others'.
fn hybrids() -> [BaseModel; 4] {
    let layers: [LayerSpec; LAYERS] = [
        attention(Some(100.0), None, Some(mlp(24))),
        mamba2(4, None),
        attention(Some(7.0), Some(3), None),
        mamba2(2, Some(mlp(20))),
        attention(None, None, Some(mlp(24))),
        mamba2(4, None),
        attention(Some(100.0), Some(5), Some(mlp(12))),
        short_conv(3, Some(mlp(20))),
        gated_delta(4, None),
        short_conv(4, None),
    ];
    [0, 3, 7, 8].map(|first| with_random_weights(spec_of([&layers[first..], &layers[..first]].concat())))
}

/// A model on a device, with random LoRA on every linear layer that takes it.
struct Tuned {
    model: Model,
    loras: Vec<(LinearId, LoraWeights)>,
    matrices: Vec<(String, Weight)>,
}

/// What one forward and backward pass gives.
#[derive(PartialEq)]
struct Outcome {
    log_probs: Vec<f32>,
    grads: Vec<Vec<f32>>,
}

const ROWS: [&[u32]; 2] = [&[3, 30, 7, 7, 19, 2, 36, 11, 25, 4, 9], &[8, 1, 22, 15, 0, 33]];

fn batch_of(rows: &[&[u32]]) -> Batch {
    let mut batch = Batch::default();
    for (row, ids) in (0..).zip(rows) {
        let labels = ids.iter().map(|id| Some(Label { id: *id, weight: 1.0 }));
        batch.push_row(ids, labels, RowSeed { seed: 5, step: 0, row });
    }
    batch
}

impl Tuned {
    fn load(device: &mut Device, base: &BaseModel, offload: Offload) -> Self {
        let model =
            Model::load(device, base, Storage { activations: DType::F32, quantization: None, offload }).unwrap();
        let lora = LoraSpec {
            rank: 2,
            alpha: 2.0,
            rank_pattern: BTreeMap::new(),
            alpha_pattern: BTreeMap::new(),
            dropout: 0.1,
            rank_stabilized: false,
            targets: Targets::All,
        };
        let mut random = Mt::new(2);
        let mut matrices = Vec::new();
        let mut push_matrix = |tensor: &TensorSpec| {
            let value = device.push(tensor.shape, DType::F32).unwrap();
            device.write(value, &draw(&mut random, value.elements(), 0.3)).unwrap();
            let weight = Weight { value, grad: Some(device.push_zeroed(tensor.shape, DType::F32).unwrap()) };
            matrices.push((tensor.name.clone(), weight));
            weight
        };
        let mut loras = Vec::new();
        for (salt, module) in (0..).zip(LoraLayout::new(base, &lora).unwrap().modules) {
            let a = push_matrix(&module.a);
            let b = push_matrix(&module.b);
            loras.push((module.linear, LoraWeights { a, b, scale: module.scale, dropout: 0.1, salt }));
        }
        Self { model, loras, matrices }
    }

    fn push_params(&self, device: &mut Device) -> ParamBindings {
        ParamBindings::push_lora(device, &self.loras, self.model.activations).unwrap()
    }

    fn grads(&self) -> impl Iterator<Item = Buf> {
        self.matrices.iter().filter_map(|(_, weight)| weight.grad)
    }

    fn forward_backward(&self, device: &mut Device, strategy: &Strategy) -> Outcome {
        let pass = |device: &mut Device| {
            self.grads().try_for_each(|grad| device.zero(grad))?;
            let params = self.push_params(device);
            let inputs = batch_of(&ROWS).upload(device)?;
            let inputs = crate::Inputs { noise: crate::Noise::DROPOUT, ..inputs };
            self.model.forward_backward(device, &params, &inputs, strategy)?;
            device.read(inputs.log_probs)
        };
        let log_probs = device.scope(pass).unwrap();
        Outcome { log_probs, grads: self.grads().map(|grad| device.read(grad).unwrap()).collect() }
    }

    /// The log-probability of the last of `ids`, from a forward over all of them with no cache.
    fn last_log_prob(&self, device: &mut Device, ids: &[u32]) -> f32 {
        let pass = |device: &mut Device| {
            let params = self.push_params(device);
            let inputs = batch_of(&[ids]).upload(device)?;
            self.model.forward(device, &params, &inputs, &RECOMPUTE_ALL)?;
            device.read(inputs.log_probs)
        };
        device.scope(pass).unwrap().pop().unwrap()
    }

    /// Samples six sequences from four prompts, and returns each prefix with the log-probability of its last token.
    /// The first prefill takes two batches. One sequence ends early, and a prompt that is shorter than a convolution
    /// takes its place while the others decode.
    fn generate(&self, device: &mut Device) -> Vec<(Vec<u32>, f32)> {
        const STEPS: u32 = 7;
        const PROMPT_SLOTS: u32 = 12;
        const PROMPTS: [PrefillRow; 3] = [
            PrefillRow { sequence: 0, ids: &[5, 9, 31, 2, 17, 6], first_slot: 0 },
            PrefillRow { sequence: 2, ids: &[12], first_slot: 6 },
            PrefillRow { sequence: 3, ids: &[20, 3, 8], first_slot: 7 },
        ];
        const LATE_PROMPT: [PrefillRow; 1] = [PrefillRow { sequence: 1, ids: &[14, 4], first_slot: 10 }];
        let sampling = SamplingParams { vocab_size: VOCAB, temperature: 1.0, top_k: None, top_p: 1.0 };
        // A sequence is its ids so far, and the slots of its prompt.
        let start = |prompt: &PrefillRow| (prompt.ids.to_vec(), prompt.slots());
        let mut sequences = [0, 0, 1, 2, 2].map(|prompt| start(&PROMPTS[prompt]));
        let mut random = Mt::new(3);
        let mut prefixes = Vec::new();
        let generate = |device: &mut Device| {
            let params = self.push_params(device);
            let size = CacheSize { token_slots: (PROMPT_SLOTS + 5 * STEPS) as usize, sequences: 5 };
            let generation = Generation::push(device, &self.model, &params, &RECOMPUTE_ALL, size)?;
            generation.forward(device, &PROMPTS, &[], 7)?;
            generation.fork(device, 0, 1)?;
            generation.fork(device, 3, 4)?;
            for step in 0..STEPS {
                let uniforms: Vec<_> = draw(&mut random, 5, 0.49).iter().map(|value| value + 0.5).collect();
                let sampled = generation.sample(device, &[0, 1, 2, 3, 4], &uniforms, sampling)?;
                let mut decodes = Vec::new();
                for (sequence, (id, log_prob)) in sampled.into_iter().enumerate() {
                    let (ids, prompt_slots) = &mut sequences[sequence];
                    ids.push(id);
                    prefixes.push((ids.clone(), log_prob));
                    let first_slot = PROMPT_SLOTS + sequence as u32 * STEPS;
                    let generated_slots = first_slot..first_slot + (ids.len() - prompt_slots.len()) as u32;
                    decodes.push(DecodeRow { sequence, id, prompt_slots: prompt_slots.clone(), generated_slots });
                }
                let mut prefills = &[][..];
                if step == 2 {
                    decodes.remove(1);
                    sequences[1] = start(&LATE_PROMPT[0]);
                    prefills = &LATE_PROMPT;
                }
                generation.forward(device, prefills, &decodes, 7)?;
            }
            fthost_backend::Result::Ok(())
        };
        device.scope(generate).unwrap();
        prefixes
    }
}

fn cpu(layout: Layout) -> Box<Device> {
    Box::new(Cpu::device(layout, 2, Kernels::fastest()).unwrap())
}

fn l2_norm(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(|value| value * value).sum::<f32>().sqrt()
}

pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    l2_norm(found.iter().zip(expected).map(|(a, b)| a - b)) / l2_norm(expected.iter().copied())
}

#[test]
fn decoding_through_the_caches_matches_the_full_forward() {
    for base in hybrids() {
        for (mut device, offload) in
            [(cpu(ROOMY), Offload::None), (cpu(ROOMY), Offload::All), (Box::new(Candle::device(ROOMY)), Offload::None)]
        {
            let tuned = Tuned::load(&mut device, &base, offload);
            let prefixes = tuned.generate(&mut device);
            assert_eq!(prefixes.len(), 5 * 7);
            let mut reference = cpu(ROOMY);
            let uncached = Tuned::load(&mut reference, &base, Offload::None);
            for (ids, found) in prefixes {
                let expected = uncached.last_log_prob(&mut reference, &ids);
                assert!((found - expected).abs() < 1e-4, "{ids:?}: {found} against {expected}");
            }
        }
    }
}

#[test]
fn lora_gradients_match_finite_differences() {
    const DISTANCE: f32 = 4e-3;
    for base in hybrids() {
        let device = &mut *cpu(ROOMY);
        let tuned = Tuned::load(device, &base, Offload::None);
        let grads = tuned.forward_backward(device, &RECOMPUTE_ALL).grads;
        // Along its own gradient, the slope of the loss in a matrix is the norm of that gradient.
        for ((name, weight), grad) in tuned.matrices.iter().zip(grads) {
            let grad_norm = l2_norm(grad.iter().copied());
            let values = device.read(weight.value).unwrap();
            let mut loss_at = |distance: f32| {
                let moved: Vec<_> =
                    values.iter().zip(&grad).map(|(value, slope)| value + distance * slope / grad_norm).collect();
                device.write(weight.value, &moved).unwrap();
                -tuned.forward_backward(device, &RECOMPUTE_ALL).log_probs.into_iter().map(f64::from).sum::<f64>()
            };
            let slope = (loss_at(DISTANCE) - loss_at(-DISTANCE)) as f32 / (2.0 * DISTANCE);
            assert!((slope - grad_norm).abs() < 1e-2 * grad_norm + 2e-3, "{name}: {slope} against {grad_norm}");
            device.write(weight.value, &values).unwrap();
        }
    }
}

#[test]
fn the_cpu_matches_the_candle_backend() {
    for base in hybrids() {
        let run =
            |device: &mut Device| Tuned::load(device, &base, Offload::None).forward_backward(device, &RECOMPUTE_ALL);
        let found = run(&mut cpu(ROOMY));
        let expected = run(&mut Candle::device(ROOMY));
        assert!(relative_error(&found.log_probs, &expected.log_probs) < 1e-5);
        for (found, expected) in found.grads.iter().zip(&expected.grads) {
            assert!(relative_error(found, expected) < 1e-4);
        }
    }
}

#[test]
fn recomputation_and_offloading_give_the_same_bits_in_exactly_the_planned_arena() {
    for base in hybrids() {
        let mut outcomes = Vec::new();
        for offload in [Offload::None, Offload::Activations, Offload::All] {
            for kept_layers in [0, 3, LAYERS] {
                let strategy = Strategy { kept_layers, ..RECOMPUTE_ALL };
                let run = |device: &mut Device| Tuned::load(device, &base, offload).forward_backward(device, &strategy);
                let mut dry = DryRun::device(Costs::CPU);
                run(&mut dry);
                let planned = dry.take_peak();
                let mut device = cpu(planned);
                outcomes.push(run(&mut device));
                assert_eq!(device.take_peak(), planned);
            }
        }
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    }
}

#[test]
fn the_dry_runs_arena_is_exact_for_sampling() {
    for base in hybrids() {
        let mut dry = DryRun::device(Costs::CPU);
        Tuned::load(&mut dry, &base, Offload::None).generate(&mut dry);
        let planned = dry.take_peak();
        let mut device = cpu(planned);
        Tuned::load(&mut device, &base, Offload::None).generate(&mut device);
        assert_eq!(device.take_peak(), planned);
    }
}

#[test]
fn each_layer_rotates_by_its_own_table_and_identical_tables_are_loaded_once() {
    let run = |second_theta: Option<f32>| {
        let layers = vec![attention(Some(100.0), None, None), attention(second_theta, None, None)];
        let mut device = cpu(ROOMY);
        let tuned = Tuned::load(&mut device, &with_random_weights(spec_of(layers)), Offload::None);
        (tuned.last_log_prob(&mut device, ROWS[0]), device.take_peak())
    };
    let (without_rope, one_table) = run(None);
    let (with_same_table, shared_table) = run(Some(100.0));
    let (with_other_table, two_tables) = run(Some(7.0));
    assert!(without_rope != with_same_table && with_same_table != with_other_table);
    assert_eq!(shared_table, one_table);
    assert!(two_tables.frozen > one_table.frozen && two_tables.stack > one_table.stack);
}
