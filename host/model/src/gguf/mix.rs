//! Picks the type of each tensor. For `q4_k_m`, these are the types that `llama-quantize` picks.

use super::description::Description;
use super::tensor::GgufTensor;
use super::tensor_type::TensorType;

/// The routers and the convolutions are small, and llama.cpp wants them in f32.
const F32_MATRICES: [&str; 3] = ["ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight"];
/// llama.cpp never quantizes this matrix of Gemma 4.
const F16_MATRIX: &str = "per_layer_model_proj.weight";
/// The projections that give the attention's values.
const VALUE_PROJECTIONS: [&str; 2] = ["attn_v.weight", "attn_qkv.weight"];

/// How a GGUF file stores its matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GgufFormat {
    F16,
    Q8_0,
    /// Most matrices have 4 bits, and those that matter most have more.
    Q4KM,
}

impl GgufFormat {
    /// The format's name in `export_gguf`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4KM => "q4_k_m",
        }
    }

    /// The value of `general.file_type`.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Q4KM => 15,
        }
    }
}

/// Returns the type of each of the description's tensors.
pub(super) fn tensor_types(description: &Description, format: GgufFormat) -> Vec<TensorType> {
    let mix = Q4Mix::new(description);
    let type_of = |tensor: &GgufTensor| {
        let name = tensor.name_in_layer();
        if tensor.shape.len() == 1 || !name.ends_with(".weight") || F32_MATRICES.contains(&name) {
            return TensorType::F32;
        }
        let wanted = match format {
            _ if tensor.is_mxfp4() => TensorType::Mxfp4,
            _ if name == F16_MATRIX => TensorType::F16,
            GgufFormat::F16 => TensorType::F16,
            GgufFormat::Q8_0 => TensorType::Q8_0,
            GgufFormat::Q4KM => mix.wanted_type(tensor),
        };
        fitted(wanted, tensor.cols())
    };
    description.tensors.iter().map(type_of).collect()
}

/// Replaces a type whose blocks do not divide a row with one that has smaller blocks and more bits.
fn fitted(wanted: TensorType, cols: usize) -> TensorType {
    if cols.is_multiple_of(wanted.block_values()) {
        return wanted;
    }
    let fallback = match wanted {
        TensorType::Q4K => TensorType::Q5_0,
        TensorType::Q5K => TensorType::Q5_1,
        TensorType::Q6K => TensorType::Q8_0,
        _ => TensorType::F16,
    };
    fitted(fallback, cols)
}

/// What the types of `q4_k_m` depend on, apart from a tensor's name.
struct Q4Mix {
    layers: usize,
    /// The layers that have one of the [`VALUE_PROJECTIONS`], in rising order.
    value_layers: Vec<usize>,
    is_tied: bool,
    /// With exactly 8 experts, as Mixtral has, llama.cpp gives the attention more bits.
    has_8_experts: bool,
    is_70b: bool,
}

impl Q4Mix {
    fn new(description: &Description) -> Self {
        let gives_values = |tensor: &&GgufTensor| VALUE_PROJECTIONS.contains(&tensor.name_in_layer());
        Self {
            layers: description.spec.layers(),
            value_layers: description.tensors.iter().filter(gives_values).filter_map(GgufTensor::layer).collect(),
            is_tied: description.find("output.weight").is_none(),
            has_8_experts: description.find("ffn_down_exps.weight").is_some_and(|experts| experts.shape[0] == 8),
            is_70b: description.is_70b,
        }
    }

    fn wanted_type(&self, tensor: &GgufTensor) -> TensorType {
        let layer = tensor.layer().unwrap_or(0);
        match tensor.name_in_layer() {
            "output.weight" => TensorType::Q6K,
            "token_embd.weight" | "per_layer_token_embd.weight" if self.is_tied => TensorType::Q6K,
            name if VALUE_PROJECTIONS.contains(&name) => self.type_of_values(layer),
            "attn_k.weight" if self.has_8_experts => TensorType::Q8_0,
            "attn_output.weight" if self.has_8_experts => TensorType::Q5K,
            name if name.starts_with("ffn_down") && gets_more_bits(layer, self.layers) => TensorType::Q6K,
            _ => TensorType::Q4K,
        }
    }

    fn type_of_values(&self, layer: usize) -> TensorType {
        let index = self.value_layers.partition_point(|earlier| *earlier < layer);
        if self.has_8_experts {
            TensorType::Q8_0
        } else if gets_more_bits(index, self.value_layers.len()) {
            TensorType::Q6K
        } else if self.is_70b {
            TensorType::Q5K
        } else {
            TensorType::Q4K
        }
    }
}

/// Whether `index` is in the first or the last eighth of `count`, or is one of every three in between.
fn gets_more_bits(index: usize, count: usize) -> bool {
    let eighth = count / 8;
    index < eighth || index >= 7 * count / 8 || (index - eighth) % 3 == 2
}
