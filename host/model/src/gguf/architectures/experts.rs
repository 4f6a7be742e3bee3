//! Routed experts. Whatever layout the model's files have, llama.cpp gets three tensors of [experts, out, in] for each
//! layer: the gate, up and down.

use std::collections::BTreeMap;

use fthost_types::Result;

use crate::base::BaseModel;
use crate::blocks::experts::RoutedExpertsSpec;
use crate::expert_weights::{DOWN, ExpertLayout, GATE_AND_UP, GATE_UP};
use crate::gguf::description::Description;
use crate::gguf::selection::Selection;
use crate::gguf::tensor::{GgufTensor, ModelTensors, Reading, Source};
use crate::layer::LayerSpec;

/// The stored shape of each tensor of the model's experts, by its name.
type Shapes = BTreeMap<String, Vec<usize>>;

/// One of the three projections of an expert.
struct Projection {
    /// The name in llama.cpp.
    name: &'static str,
    /// The module in files that have tensors for each expert.
    module: &'static str,
    /// The parameter in files that have the experts fused.
    parameter: &'static str,
    /// The rows and the columns of one expert's matrix.
    shape: [usize; 2],
    /// The rows of one expert's matrix in `parameter`, which may hold two projections.
    fused_rows: usize,
    /// Where the projection's outputs are among those of `parameter`.
    outputs: Selection,
}

/// Adds the metadata and the tensors of the model's routed experts, if it has any. An architecture that has experts
/// has the same in all layers, which [`require_in_every_layer`] checks where a config could say otherwise.
pub(super) fn add(description: &mut Description, model: &BaseModel, shapes: &Shapes) -> Result<()> {
    let spec = description.spec;
    let Some(routed) = spec.layers.iter().find_map(LayerSpec::routed_experts) else { return Ok(()) };
    if !routed.renormalize {
        return Err(description.unsupported("norm_topk_prob: false"));
    }
    description.add_count("expert_count", routed.experts);
    description.add_count("expert_used_count", routed.top_k);
    description.add_count("expert_feed_forward_length", routed.intermediate_size);

    for layer in 0..spec.layers() {
        let module = format!("{}.{layer}.{}", spec.layers_name, routed.name);
        let experts = LayerExperts { routed, layer, module };
        for projection in projections(&routed, spec.embedding.hidden_size) {
            description.tensors.push(experts.matrices(&projection, model, shapes)?);
            if routed.bias {
                description.tensors.push(experts.biases(&projection));
            }
        }
    }
    Ok(())
}

pub(super) fn require_in_every_layer(description: &Description) -> Result<()> {
    if description.spec.layers.iter().any(|layer| layer.routed_experts().is_none()) {
        return Err(description.unsupported("layers without experts (mlp_only_layers, decoder_sparse_step)"));
    }
    Ok(())
}

fn projections(routed: &RoutedExpertsSpec, hidden_size: usize) -> [Projection; 3] {
    let width = routed.intermediate_size;
    let half_of_gate_up = |name, half: usize| Projection {
        name,
        module: GATE_AND_UP[half],
        parameter: GATE_UP,
        shape: [width, hidden_size],
        fused_rows: 2 * width,
        outputs: match routed.layout {
            ExpertLayout::Interleaved => Selection::Strided { first: half, step: 2 },
            ExpertLayout::Fused | ExpertLayout::Separate => Selection::Strided { first: half * width, step: 1 },
        },
    };
    let down = Projection {
        name: "ffn_down_exps",
        module: DOWN,
        parameter: DOWN,
        shape: [hidden_size, width],
        fused_rows: hidden_size,
        outputs: Selection::All,
    };
    [half_of_gate_up("ffn_gate_exps", 0), half_of_gate_up("ffn_up_exps", 1), down]
}

/// The experts of one layer.
struct LayerExperts {
    routed: RoutedExpertsSpec,
    layer: usize,
    /// The full name of the experts' module.
    module: String,
}

impl LayerExperts {
    fn matrices(&self, projection: &Projection, model: &BaseModel, shapes: &Shapes) -> Result<GgufTensor> {
        let Self { routed, layer, module } = self;
        let [rows, cols] = projection.shape;
        let name = format!("blk.{layer}.{}.weight", projection.name);
        let shape = vec![routed.experts, rows, cols];

        let parameter = format!("{module}.{}", projection.parameter);
        let Some(fused_shape) = shapes.get(&parameter) else {
            let names = (0..routed.experts).map(|expert| format!("{module}.{expert}.{}.weight", projection.module));
            let source = ModelTensors {
                names: names.collect(),
                shape: vec![rows, cols],
                matrix: [rows, cols],
                reading: Reading::AsStored,
            };
            return Ok(GgufTensor::new(name, shape, Source::Model(source)));
        };
        let matrix = [projection.fused_rows, cols];
        let reading = if model.tensor(&parameter, fused_shape)?.is_some_and(|tensor| tensor.is_mxfp4()) {
            Reading::Mxfp4Blocks
        } else if routed.layout.is_transposed(fused_shape, matrix) {
            Reading::Transposed
        } else {
            Reading::AsStored
        };
        let source = ModelTensors { names: vec![parameter], shape: fused_shape.clone(), matrix, reading };
        Ok(GgufTensor { rows: projection.outputs, ..GgufTensor::new(name, shape, Source::Model(source)) })
    }

    fn biases(&self, projection: &Projection) -> GgufTensor {
        let Self { routed, layer, module } = self;
        let [outputs, _] = projection.shape;
        let matrix = [routed.experts, projection.fused_rows];
        let names = vec![format!("{module}.{}_bias", projection.parameter)];
        let source = Source::Model(ModelTensors { names, shape: matrix.to_vec(), matrix, reading: Reading::AsStored });
        let name = format!("blk.{layer}.{}.bias", projection.name);
        GgufTensor { columns: projection.outputs, ..GgufTensor::new(name, vec![routed.experts, outputs], source) }
    }
}
