//! Loads the matrices of routed experts, from each layout that checkpoints have.
//!
//! On a device, every layout becomes two stacks of matrices, in which each expert has its gate's rows before its up's.

use fthost_backend::{Buf, DType};
use fthost_types::Result;

use crate::loader::{Loader, MatrixSpec, StackedPart};
use crate::params::ExpertStack;

/// The names of the two parameters in which transformers holds all the experts of a layer.
pub(crate) const GATE_UP: &str = "gate_up_proj";
pub(crate) const DOWN: &str = "down_proj";
/// The modules that make up [`GATE_UP`], in files that have a tensor for each expert.
pub(crate) const GATE_AND_UP: [&str; 2] = ["gate_proj", "up_proj"];

/// How the experts' matrices are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertLayout {
    /// Each expert has a tensor for each projection, such as `experts.3.up_proj.weight`.
    Separate,
    /// `gate_up_proj` and `down_proj` are `[experts, out, in]`, with the gate's outputs first. Files whose shapes fit
    /// only as `[experts, in, out]` are read that way, as transformers does for Qwen3-VL.
    Fused,
    /// `gate_up_proj` and `down_proj` are `[experts, in, out]`, and the outputs of the gate and of up take turns.
    Interleaved,
}

impl ExpertLayout {
    /// Whether a tensor of `stored_shape` holds matrices of `[outputs, inputs]` with those two axes swapped.
    pub fn is_transposed(self, stored_shape: &[usize], [outputs, inputs]: [usize; 2]) -> bool {
        self == Self::Interleaved || (outputs != inputs && stored_shape.get(1..) == Some(&[inputs, outputs]))
    }
}

/// Describes the experts of one layer, as `config.json` has them.
#[derive(Clone, Copy)]
pub(crate) struct StoredExperts<'a> {
    /// The full name of the experts' module.
    pub module: &'a str,
    pub layout: ExpertLayout,
    pub experts: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub bias: bool,
}

pub(crate) struct ExpertWeights {
    pub gate_up: ExpertMatrices, // [experts · 2 · intermediate, hidden]
    pub down: ExpertMatrices,    // [experts · hidden, intermediate]
}

/// One projection of all the experts of a layer.
#[derive(Clone, Copy)]
pub(crate) struct ExpertMatrices {
    pub weights: Buf,        // [experts · out, in]
    pub biases: Option<Buf>, // [experts, out]
    /// The index under which a pass binds LoRA.
    pub index: usize,
}

impl StoredExperts<'_> {
    pub fn load(self, loader: &mut Loader) -> Result<ExpertWeights> {
        let Self { hidden_size, intermediate_size, .. } = self;
        let stored = Self { layout: self.layout_in_files(loader), ..self };
        Ok(ExpertWeights {
            gate_up: stored.load_projection(loader, GATE_UP, &GATE_AND_UP, [2 * intermediate_size, hidden_size])?,
            down: stored.load_projection(loader, DOWN, &[DOWN], [hidden_size, intermediate_size])?,
        })
    }

    /// Picks between separate and fused tensors, since releases of transformers differ in which they save. If the files
    /// have neither, the published layout stays, so that an error names one of its tensors.
    fn layout_in_files(self, loader: &Loader) -> ExpertLayout {
        let Self { module, experts, hidden_size, intermediate_size, .. } = self;
        let has_fused = |shape: [usize; 3]| loader.has_tensor(&format!("{module}.{DOWN}"), &shape);
        if self.layout == ExpertLayout::Interleaved {
            ExpertLayout::Interleaved
        } else if loader.has_tensor(&format!("{module}.0.{DOWN}.weight"), &[hidden_size, intermediate_size]) {
            ExpertLayout::Separate
        } else if has_fused([experts, hidden_size, intermediate_size])
            || has_fused([experts, intermediate_size, hidden_size])
        {
            ExpertLayout::Fused
        } else {
            self.layout
        }
    }

    /// Loads the parameter `name`. In the separate layout, the modules `parts` share each expert's outputs out.
    fn load_projection(
        self,
        loader: &mut Loader,
        name: &str,
        parts: &[&str],
        [outputs, inputs]: [usize; 2],
    ) -> Result<ExpertMatrices> {
        let Self { module, experts, .. } = self;
        let parameter = format!("{module}.{name}");
        let is_interleaved = self.layout == ExpertLayout::Interleaved && name == GATE_UP;
        let row_order: Option<Vec<_>> =
            is_interleaved.then(|| (0..outputs).step_by(2).chain((1..outputs).step_by(2)).collect());

        let mut tensors = Vec::new();
        if self.layout == ExpertLayout::Separate {
            for expert in 0..experts {
                tensors.extend(parts.iter().map(|part| StackedPart {
                    name: format!("{module}.{expert}.{part}.weight"),
                    shape: vec![outputs / parts.len(), inputs],
                    is_transposed: false,
                    row_order: None,
                }));
            }
        } else {
            let mut shape = vec![experts, inputs, outputs];
            if self.layout != ExpertLayout::Interleaved && !loader.has_tensor(&parameter, &shape) {
                shape = vec![experts, outputs, inputs];
            }
            let is_transposed = self.layout.is_transposed(&shape, [outputs, inputs]);
            tensors.push(StackedPart { name: parameter.clone(), shape, is_transposed, row_order: row_order.clone() });
        }
        let weights = loader.stacked_matrix(&tensors)?;
        loader.has_unquantized_experts |= !matches!(weights.dtype(), DType::Quantized(_));

        let mut biases = None;
        if self.bias {
            biases = Some(loader.f32_matrix(&format!("{parameter}_bias"), [experts, outputs], row_order.as_deref())?);
        }
        let index = loader.register_linear(&[MatrixSpec { name: parameter, shape: [outputs, inputs] }]);
        if let Some(registered) = loader.linears.last_mut() {
            let is_transposed = self.layout == ExpertLayout::Interleaved;
            registered.id.experts = Some(ExpertStack { count: experts, is_transposed, is_interleaved });
        }
        Ok(ExpertMatrices { weights, biases, index })
    }
}
