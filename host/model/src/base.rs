//! A base model before it is loaded, and the checks that read its weights where they lie.

use fthost_types::{Error, Result};

use crate::families::{Trunk, TrunkNames};
use crate::{ModelSpec, SavedAdapter, TensorFiles, bad_model};

/// A model as it lies on disk.
pub struct BaseModel {
    pub spec: ModelSpec,
    /// Without one, the model can be planned but not trained.
    pub checkpoint: Option<TensorFiles>,
    pub merged: Vec<SavedAdapter>,
    /// Whether `config.json` ties the head to the embeddings, but the checkpoint has a different head, which is used.
    pub has_own_head: bool,
}

/// The name under which transformers loads the tensor `stored`. It adds or removes the base model's prefix, such as
/// `model.`, where that gives the name of a module.
fn canonical_name(stored: &str, names: TrunkNames) -> Option<String> {
    let is_in_model = |name: &&str| {
        let modules = [names.embeddings, names.layers, names.norm, names.head];
        modules.iter().any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    };
    let (prefix, _) = names.embeddings.split_once('.')?;
    let prefix = format!("{prefix}.");
    // Mamba's first checkpoints call the embeddings `embedding`.
    let stored = stored.replace("embedding.weight", "embeddings.weight");
    let longer = format!("{prefix}{stored}");
    let spellings = [Some(stored.as_str()), stored.strip_prefix(&prefix), Some(longer.as_str())];
    spellings.into_iter().flatten().find(is_in_model).map(String::from)
}

impl BaseModel {
    /// Matches the checkpoint's tensors to the model's, as transformers does.
    pub fn new(mut config: ModelSpec, checkpoint: Option<TensorFiles>) -> Result<Self> {
        let Some(mut checkpoint) = checkpoint else {
            return Ok(Self { spec: config, checkpoint: None, merged: Vec::new(), has_own_head: false });
        };
        let Trunk { vocab_size, hidden_size, tie_word_embeddings, names, .. } = config.trunk;
        for stored in checkpoint.names().map(String::from).collect::<Vec<_>>() {
            if let Some(name) = canonical_name(&stored, names) {
                checkpoint.rename(&stored, &name);
            }
        }

        let [head, embeddings] = [names.head, names.embeddings].map(|module| format!("{module}.weight"));
        if tie_word_embeddings {
            // A tied matrix may be stored under either of its names.
            checkpoint.rename(&head, &embeddings);
        } else if checkpoint.shape(&head).is_none() && checkpoint.shape(&embeddings).is_some() {
            return Err(bad_model(format!(
                "{}: tensor {head} is missing; if this model's head is its embeddings, set tie_word_embeddings to \
                 true in config.json",
                checkpoint.name
            )));
        }
        // The plan depends on whether the head is a matrix of its own, so a sample decides. `check_tie` reads the rest.
        let shape = [vocab_size, hidden_size];
        let has_own_head = tie_word_embeddings
            && checkpoint.shape(&head).is_some()
            && !checkpoint.tensor(&head, &shape)?.seems_to_equal(&checkpoint.tensor(&embeddings, &shape)?)?;
        config.trunk.tie_word_embeddings &= !has_own_head;
        Ok(Self { spec: config, checkpoint: Some(checkpoint), merged: Vec::new(), has_own_head })
    }

    /// The names of the head's weight and of the embeddings, if they are one matrix.
    pub(crate) fn tie(&self) -> Option<[String; 2]> {
        let trunk = &self.spec.trunk;
        let names = self.spec.trunk.names;
        trunk.tie_word_embeddings.then(|| [names.head, names.embeddings].map(|module| format!("{module}.weight")))
    }

    /// Those of `ids` whose embeddings look as if they were never trained: next to nothing, or all but the same as
    /// another's.
    pub fn untrained(&self, ids: &[u32]) -> Result<Vec<u32>> {
        const COMPARED: usize = 64;
        // The cosine of SmolLM2's two markers is 0.9998 in the base model, and about 0.99 in the instruct one.
        const TWINS: f32 = 0.999;
        let Trunk { vocab_size, hidden_size, names, .. } = self.spec.trunk;
        let Some(table) = self.tensor(&format!("{}.weight", names.embeddings), &[vocab_size, hidden_size])? else {
            return Ok(Vec::new());
        };
        let row = |id: usize| {
            table.values(id * hidden_size..(id + 1) * hidden_size).map_err(|cause| Error::io("the embeddings", &cause))
        };
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let usual = (0..COMPARED).map(|at| row(at * vocab_size / COMPARED).map(|values| dot(&values, &values)));
        let mut usual = usual.collect::<Result<Vec<_>>>()?;
        usual.sort_by(f32::total_cmp);
        let ids: Vec<_> = ids.iter().copied().filter(|id| (*id as usize) < vocab_size).collect();
        let rows = ids.iter().map(|id| row(*id as usize)).collect::<Result<Vec<_>>>()?;
        let is_untrained = |at: &usize| {
            let own = &rows[*at];
            let mut others = rows.iter().enumerate().filter(|(other, _)| other != at);
            let is_twin =
                |(_, other): (_, &Vec<f32>)| dot(own, other) > TWINS * (dot(own, own) * dot(other, other)).sqrt();
            dot(own, own) < 0.01 * usual[COMPARED / 2] || others.any(is_twin)
        };
        Ok((0..ids.len()).filter(is_untrained).map(|at| ids[at]).collect())
    }

    /// Hashes the first values of every matrix in the layers, without any merged adapter. That tells one model's weights
    /// from another's at next to no cost. Saved adapters record it, so it must stay the same in later releases.
    /// Returns none if the weights cannot be read.
    pub fn fingerprint(&self) -> Option<String> {
        const VALUES_PER_MATRIX: usize = 64;
        let checkpoint = self.checkpoint.as_ref()?;
        let mut bytes = Vec::new();
        let in_layers = |name: &&str| name.starts_with(self.spec.trunk.names.layers) && name.ends_with(".weight");
        for name in checkpoint.names().filter(in_layers) {
            let Some(shape @ [_, _]) = checkpoint.shape(name) else { continue };
            let matrix = checkpoint.tensor(name, shape).ok()?;
            let values = matrix.values(0..matrix.elements.min(VALUES_PER_MATRIX)).ok()?;
            bytes.extend(values.into_iter().flat_map(f32::to_le_bytes));
        }
        Some(format!("{:016x}", twox_hash::XxHash3_64::oneshot(&bytes)))
    }

    /// Refuses a tied head that differs from the embeddings in so few places that [`Self::new`] missed them.
    /// It reads both in full, so it is no part of planning.
    pub fn check_tie(&self) -> Result<()> {
        let (Some([head, embeddings]), Some(checkpoint)) = (self.tie(), &self.checkpoint) else { return Ok(()) };
        let shape = [self.spec.trunk.vocab_size, self.spec.trunk.hidden_size];
        if checkpoint.shape(&head).is_some()
            && !checkpoint.tensor(&head, &shape)?.equals(&checkpoint.tensor(&embeddings, &shape)?)?
        {
            let remedy = "set tie_word_embeddings to false in config.json";
            return Err(bad_model(format!(
                "the model's {head} differs from its embeddings, yet is tied to them; {remedy}"
            )));
        }
        Ok(())
    }
}
