//! The table of all the tensors in a model's files.
//!
//! A mixture of experts may have 40,000 matrices, and bitsandbytes stores each as six tensors. The table is built
//! before any memory is granted, so it keeps one name for all the pieces of a matrix, and one copy of each form.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fthost_types::Bytes;

use super::header::{Entry, Form};

/// The most memory that the table may take.
const MAX_TABLE: Bytes = Bytes::mib(12);
/// What a name or a form takes besides its contents: its share of a tree's node, and its allocations' overhead.
const BYTES_PER_KEY: usize = 112;

/// The part that a stored tensor plays in a tensor of the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The tensor of the name itself, which holds the values, or the codes of bitsandbytes or FP8.
    Main,
    Absmax,
    QuantMap,
    NestedAbsmax,
    NestedQuantMap,
    Nf4State,
    Fp4State,
    Fp8Scales,
    /// The scale of FP8 activations. Activations are never quantized, so it is not read.
    ActivationScale,
    Mxfp4Blocks,
    Mxfp4Scales,
}

/// Each ending of a stored name that gives it a role, and what stands in its place in the name of the whole tensor.
const ENDINGS: [(&str, &str, Role); 11] = [
    (".absmax", "", Role::Absmax),
    (".quant_map", "", Role::QuantMap),
    (".nested_absmax", "", Role::NestedAbsmax),
    (".nested_quant_map", "", Role::NestedQuantMap),
    (".quant_state.bitsandbytes__nf4", "", Role::Nf4State),
    (".quant_state.bitsandbytes__fp4", "", Role::Fp4State),
    ("_scale_inv", "", Role::Fp8Scales),
    (".activation_scale", ".weight", Role::ActivationScale),
    ("_proj_activation_scale", "_proj", Role::ActivationScale),
    ("_proj_blocks", "_proj", Role::Mxfp4Blocks),
    ("_proj_scales", "_proj", Role::Mxfp4Scales),
];

impl Role {
    /// Splits a stored name into the name of the whole tensor and a role.
    fn split(stored: &str) -> (String, Self) {
        let matching = |(ending, replacement, role): &(&str, &str, Self)| {
            Some(([stored.strip_suffix(ending)?, replacement].concat(), *role))
        };
        ENDINGS.iter().find_map(matching).unwrap_or_else(|| (stored.to_owned(), Self::Main))
    }

    /// Returns the name under which this piece of the tensor `name` is stored.
    pub fn stored_name(self, name: &str) -> String {
        let matching = |(ending, replacement, role): &(&str, &str, Self)| {
            Some([name.strip_suffix(replacement).filter(|_| *role == self)?, ending].concat())
        };
        ENDINGS.iter().find_map(matching).unwrap_or_else(|| name.to_owned())
    }
}

/// One stored tensor.
pub(super) struct Piece {
    pub form: Arc<Form>,
    /// The position of the first element in the file, in bytes.
    pub offset: u64,
    /// The index of the file that holds it.
    pub file: u32,
    pub role: Role,
}

#[derive(Default)]
pub(super) struct Table {
    pub tensors: BTreeMap<Box<str>, Vec<Piece>>,
    forms: BTreeSet<Arc<Form>>,
    /// An estimate of the memory that the table takes.
    bytes: usize,
}

impl Table {
    /// Adds a tensor, in place of an earlier one of that name. An error is a phrase to follow the file's name.
    pub fn insert(&mut self, stored_name: &str, file: u32, entry: Entry) -> Result<(), String> {
        let form = self.share(entry.form);
        let (name, role) = Role::split(stored_name);
        let pieces = self.tensors.entry(name.into()).or_insert_with_key(|name| {
            self.bytes += BYTES_PER_KEY + name.len();
            Vec::new()
        });
        pieces.retain(|piece| piece.role != role);
        pieces.reserve_exact(1);
        pieces.push(Piece { form, offset: entry.offset, file, role });
        self.bytes += size_of::<Piece>();
        if Bytes::from(self.bytes) > MAX_TABLE {
            return Err(format!("has too many tensors: the table of the model's tensors is limited to {MAX_TABLE}"));
        }
        Ok(())
    }

    fn share(&mut self, form: Form) -> Arc<Form> {
        if let Some(shared) = self.forms.get(&form) {
            return Arc::clone(shared);
        }
        // Each dimension has its length, and may have an axis.
        self.bytes += BYTES_PER_KEY + size_of::<Form>() + 3 * size_of_val(&form.shape[..]);
        let shared = Arc::new(form);
        self.forms.insert(Arc::clone(&shared));
        shared
    }
}
