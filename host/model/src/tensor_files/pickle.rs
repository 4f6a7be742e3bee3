//! The pickles in PyTorch's files. candle reads them as data, and calls nothing in them.

use candle_core::pickle::{Object, Stack};
use safetensors::Dtype;

/// A small pickle can repeat and nest its objects without end, so the sizes of all that it makes are
/// summed. A tensor's description makes about 40.
const MAX_OBJECTS: usize = 250_000;
const MAX_DEPTH: usize = 16;

/// Reads one pickle from the start of `text`, and leaves the rest. An error is a phrase to follow the file's name.
pub(super) fn unpickle(text: &mut &[u8]) -> Result<Object, String> {
    // BINGET, LONG_BINGET, BINPUT and LONG_BINPUT copy the object on top of the stack.
    const COPIES: &[u8] = b"hjqr";
    const PAST_LIMITS: &str = "has a pickle past the limits on its size and nesting";
    let unreadable =
        |cause: String| format!("has a pickle that cannot be read: {cause}; save the model again as safetensors");
    let mut stack = Stack::empty();
    let mut objects_left = MAX_OBJECTS;
    loop {
        // candle overflows on a LONG1 of more than 8 bytes.
        if let [0x8a, 9..=u8::MAX, ..] = **text {
            return Err(unreadable("a number has more than 64 bits".to_owned()));
        }
        let copies = text.first().is_some_and(|code| COPIES.contains(code));
        if stack.read(text).map_err(|cause| unreadable(cause.to_string()))? {
            return stack.finalize().map_err(|cause| unreadable(cause.to_string()));
        }
        let Some(top) = stack.stack().last() else { continue };
        let top_size = size(top, MAX_DEPTH).ok_or(PAST_LIMITS)?;
        if copies {
            objects_left = objects_left.checked_sub(top_size).ok_or(PAST_LIMITS)?;
        }
    }
}

/// Measures `object` in units of one plain object. It has no size if it is nested deeper than `depth`.
fn size(object: &Object, depth: usize) -> Option<usize> {
    let inner = |part| size(part, depth.checked_sub(1)?);
    let parts = match object {
        Object::Tuple(items) | Object::List(items) => items.iter().map(inner).sum(),
        Object::Dict(members) => members.iter().flat_map(|(key, value)| [key, value]).map(inner).sum(),
        Object::Reduce { callable, args } | Object::Build { callable, args } => Some(inner(callable)? + inner(args)?),
        Object::PersistentLoad(id) => inner(id),
        Object::Unicode(text) => Some(text.len() / size_of::<Object>()),
        Object::Class { module_name, class_name } => Some((module_name.len() + class_name.len()) / size_of::<Object>()),
        _ => Some(0),
    };
    Some(1 + parts?)
}

/// A tensor as a pickle describes it: a view of a storage, whose bytes lie elsewhere in the file.
pub(super) struct TensorView {
    pub storage_key: String,
    /// PyTorch's name for the storage's class, such as `HalfStorage`, or for its dtype, such as `float8_e5m2`.
    pub type_name: String,
    /// The index of the view's first element in the storage.
    pub first: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

fn as_usize(object: &Object) -> Option<usize> {
    match *object {
        Object::Int(number) => number.try_into().ok(),
        Object::Long(number) => number.try_into().ok(),
        _ => None,
    }
}

fn as_tuple(object: &Object) -> Option<&[Object]> {
    if let Object::Tuple(items) = object { Some(items) } else { None }
}

fn class_name(object: &Object) -> Option<&str> {
    if let Object::Class { class_name, .. } = object { Some(class_name) } else { None }
}

impl TensorView {
    /// Reads `object` if it is a tensor, or a parameter around one.
    pub fn of(object: &Object) -> Option<Self> {
        let Object::Reduce { callable, args } = object else { return None };
        Self::of_call(class_name(callable)?, as_tuple(args)?)
    }

    fn of_call(function: &str, arguments: &[Object]) -> Option<Self> {
        match (function, arguments) {
            ("_rebuild_parameter" | "_rebuild_parameter_with_state", [tensor, ..]) => Self::of(tensor),
            // A tensor with Python attributes.
            ("_rebuild_from_type_v2", [function, _, arguments, ..]) => {
                Self::of_call(class_name(function)?, as_tuple(arguments)?)
            }
            (
                "_rebuild_tensor_v2" | "_rebuild_tensor_v3",
                [Object::PersistentLoad(id), first, shape, strides, rest @ ..],
            ) => {
                let [_, storage_class, Object::Unicode(key), ..] = as_tuple(id)? else { return None };
                let class = if function == "_rebuild_tensor_v3" { rest.get(2)? } else { storage_class };
                let view = Self {
                    storage_key: key.clone(),
                    type_name: class_name(class)?.to_owned(),
                    first: as_usize(first)?,
                    shape: as_tuple(shape)?.iter().map(as_usize).collect::<Option<_>>()?,
                    strides: as_tuple(strides)?.iter().map(as_usize).collect::<Option<_>>()?,
                };
                (view.shape.len() == view.strides.len()).then_some(view)
            }
            _ => None,
        }
    }

    /// The name in safetensors for the type of the view's elements.
    pub fn stored_type(&self) -> Option<Dtype> {
        Some(match self.type_name.as_str() {
            "BoolStorage" => Dtype::BOOL,
            "ByteStorage" => Dtype::U8,
            "CharStorage" => Dtype::I8,
            "ShortStorage" => Dtype::I16,
            "IntStorage" => Dtype::I32,
            "LongStorage" => Dtype::I64,
            "uint16" => Dtype::U16,
            "uint32" => Dtype::U32,
            "uint64" => Dtype::U64,
            "float8_e4m3fn" => Dtype::F8_E4M3,
            "float8_e5m2" => Dtype::F8_E5M2,
            "HalfStorage" => Dtype::F16,
            "BFloat16Storage" => Dtype::BF16,
            "FloatStorage" => Dtype::F32,
            "DoubleStorage" => Dtype::F64,
            "ComplexFloatStorage" => Dtype::C64,
            _ => return None,
        })
    }

    /// The size of one element.
    pub fn element_bytes(&self) -> Option<usize> {
        Some(self.stored_type()?.bitsize() / 8)
    }

    /// The number of elements that the view's storage must have, unless that number overflows.
    pub fn storage_len(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        let mut last = self.first;
        for (len, stride) in self.shape.iter().zip(&self.strides) {
            last = last.checked_add((len - 1).checked_mul(*stride)?)?;
        }
        last.checked_add(1)
    }

    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1_usize;
        for (len, stride) in self.shape.iter().zip(&self.strides).rev() {
            if *len > 1 && *stride != expected {
                return false;
            }
            expected = expected.saturating_mul(*len);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pickles_that_grow_without_end_are_refused() {
        let doubling = [&b"]q\0"[..], &b"h\0h\0h\0\x87q\0".repeat(15), b"."].concat();
        let nested = [&b"]"[..], &b"\x85".repeat(100_000), b"."].concat();
        for text in [doubling, nested] {
            assert!(unpickle(&mut &text[..]).unwrap_err().contains("past the limits"));
        }
    }
}
