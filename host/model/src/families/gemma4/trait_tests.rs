//! Tests that the references depend on each of Gemma's special traits: without any one, the loss misses its tolerance.

use std::path::PathBuf;

use fthost_backend::{Activation, Cpu, DType, Device, Kernels, Layout, usual_attention_scale};
use fthost_files::Files;
use fthost_types::{Grants, Offload, Strategy};
use serde_json::Value;

use crate::blocks::experts::RoutedExpertsSpec;
use crate::blocks::{FeedForwardSpec, GemmaFeedForwardSpec, KvSharing, RopeScaling, RopeSpec};
use crate::mixers::{AttentionSpec, MixerSpec};
use crate::{BaseModel, Batch, Label, Model, ModelSpec, ParamBindings, RowSeed, Storage, TensorFiles};

/// The tolerance of the loss in f32.
const TOLERANCE: f64 = 1e-5;

type SwitchOff = (&'static str, fn(&mut ModelSpec));

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Returns how far the loss of a reference's base model is from transformers', once `change` is made.
fn loss_error(reference: &str, change: fn(&mut ModelSpec)) -> f64 {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(reference);
    let model_folder = Files::new(Grants::Everything).folder(&folder.join("model")).unwrap();
    let mut spec = ModelSpec::read(&model_folder).unwrap();
    change(&mut spec);
    let base = BaseModel::new(spec, Some(TensorFiles::of_model(&model_folder).unwrap())).unwrap();

    let mut batch = Batch::default();
    for row in read_json(folder.join("batch.json")).as_array().unwrap() {
        let ids: Vec<u32> = serde_json::from_value(row["input_ids"].clone()).unwrap();
        // A label of -100 is no `u64`, and so becomes `None`.
        let label = |id: &Value| id.as_u64().map(|id| Label { id: id as u32, weight: 1.0 });
        batch.push_row(&ids, row["labels"].as_array().unwrap().iter().map(label), RowSeed::default());
    }
    let layout = Layout { frozen: 1 << 21, stack: 1 << 22, offload: 0 };
    let device: &mut Device = &mut Cpu::device(layout, 1, Kernels::fastest()).unwrap();
    let storage = Storage { activations: DType::F32, quantization: None, offload: Offload::None };
    let model = Model::load(device, &base, storage).unwrap();
    let inputs = batch.upload(device).unwrap();
    let strategy = Strategy { micro_batch_tokens: 256, kept_layers: 0, mlp_chunk_tokens: 64, loss_chunk_tokens: 64 };
    model.forward(device, &ParamBindings::default(), &inputs, &strategy).unwrap();

    let log_probs = device.read(inputs.log_probs).unwrap();
    let loss = -log_probs.iter().copied().map(f64::from).sum::<f64>() / log_probs.len() as f64;
    (loss - read_json(folder.join("expected.json"))["lora"]["loss_without_adapter"].as_f64().unwrap()).abs()
}

fn each_attention(spec: &mut ModelSpec, change: impl Fn(&mut AttentionSpec)) {
    for layer in &mut spec.layers {
        let MixerSpec::Attention(attention) = &mut layer.mixer else { unreachable!() };
        change(attention);
    }
}

fn each_feed_forward(spec: &mut ModelSpec, change: impl Fn(&mut GemmaFeedForwardSpec)) {
    for layer in &mut spec.layers {
        let Some(FeedForwardSpec::Gemma(feed_forward)) = &mut layer.feed_forward else { unreachable!() };
        change(feed_forward);
    }
}

fn each_experts(spec: &mut ModelSpec, change: impl Fn(&mut RoutedExpertsSpec)) {
    each_feed_forward(spec, |block| change(&mut block.experts.as_mut().unwrap().routed));
}

fn each_rope(spec: &mut ModelSpec, change: impl Fn(&mut RopeSpec)) {
    spec.layers.iter_mut().filter_map(|layer| layer.rope.as_mut()).for_each(change);
}

const OF_BOTH_GENERATIONS: &[SwitchOff] = &[
    ("the embeddings' scale", |spec| spec.embedding_scale = None),
    ("the window", |spec| each_attention(spec, |attention| attention.window = None)),
    ("the scores' scale", |spec| {
        each_attention(spec, |attention| attention.scale = usual_attention_scale(attention.head_dim))
    }),
    ("the norms of q and k", |spec| each_attention(spec, |attention| attention.qk_norm = None)),
    ("the norm after attention", |spec| each_attention(spec, |attention| attention.output_norm = None)),
    ("GELU", |spec| each_feed_forward(spec, |block| block.mlp.activation = Activation::Silu)),
    ("RoPE's scaling", |spec| each_rope(spec, |rope| rope.scaling = RopeScaling::None)),
    ("RoPE's base by layer", |spec| {
        let theta = spec.layers[0].rope.as_ref().unwrap().theta;
        each_rope(spec, |rope| rope.theta = theta)
    }),
];

const OF_GEMMA4: &[SwitchOff] = &[
    ("the layers' scalars", |spec| spec.layer_scalar_name = None),
    ("the per-layer inputs", |spec| spec.per_layer_inputs = None),
    ("each layer's own input", |spec| each_feed_forward(spec, |block| block.layer_index = 0)),
];

const FINAL_CAP: SwitchOff = ("the final cap", |spec| spec.logit_soft_cap = None);

fn check(reference: &str, traits: &[&[SwitchOff]]) {
    assert!(loss_error(reference, |_| {}) < TOLERANCE, "{reference}");
    for (name, switch_off) in traits.concat() {
        let error = loss_error(reference, switch_off);
        assert!(error > 10.0 * TOLERANCE, "{reference} without {name} is off by only {error}");
    }
}

#[test]
fn each_trait_of_gemma3_changes_the_loss() {
    let offset: SwitchOff =
        ("the norms' offset", |spec| each_feed_forward(spec, |block| block.output_norm.adds_one = false));
    check("gemma3_text", &[OF_BOTH_GENERATIONS, &[offset, FINAL_CAP]]);
    check("gemma3", &[OF_BOTH_GENERATIONS, &[offset]]);
}

#[test]
fn each_trait_of_gemma4_changes_the_loss() {
    check("gemma4_text", &[OF_BOTH_GENERATIONS, OF_GEMMA4, &[FINAL_CAP]]);
    // These files have every `v_proj`, and like Google's they have projections for the layers that share.
    let with_own_projections: &[SwitchOff] = &[
        ("the norm of v", |spec| each_attention(spec, |attention| attention.value_norm = None)),
        ("sharing", |spec| each_attention(spec, |attention| attention.kv_sharing = KvSharing::None)),
    ];
    check("gemma4", &[OF_BOTH_GENERATIONS, OF_GEMMA4, with_own_projections, &[FINAL_CAP]]);
}

#[test]
fn each_trait_of_gemma4s_experts_changes_the_loss() {
    let of_experts: &[SwitchOff] = &[
        ("the experts", |spec| each_feed_forward(spec, |block| block.experts = None)),
        ("the number of chosen experts", |spec| each_experts(spec, |routed| routed.top_k -= 1)),
        ("each expert's scale", |spec| each_experts(spec, |routed| routed.router.expert_scales = None)),
        ("the experts' GELU", |spec| each_experts(spec, |routed| routed.activation = Activation::Silu)),
    ];
    check("gemma4_moe", &[OF_BOTH_GENERATIONS, of_experts]);
}
