//! PyTorch's `.bin` files: a zip archive of a pickled dictionary and the storages that it names.
//! candle reads the pickle as data, and calls nothing in it.

use std::io::{BufReader, Read};
use std::path::Path;

use candle_core::pickle::{Object, Stack, TensorInfo};
use fthost_backend::DType;
use fthost_files::InputFile;
use zip::{CompressionMethod, ZipArchive};

use super::{Entry, Header, MAX_HEADERS};

/// A small pickle can repeat and nest its objects without end, so the sizes of all that it makes are
/// summed. A tensor's description makes about 40.
const MAX_OBJECTS: usize = 250_000;
const MAX_DEPTH: usize = 16;

/// The error is the cause, in words.
pub(super) fn read_header(input: &InputFile, room: u64) -> Result<Header, String> {
    let damaged = |cause: &dyn std::fmt::Display| format!("is damaged: {cause}; download it again");
    let mut archive = ZipArchive::new(BufReader::new(&input.file)).map_err(|_| {
        "is cut short, or is not an archive as PyTorch 1.6 and later save them; download or save it again".to_owned()
    })?;
    let pickle = archive.file_names().flatten().find(|name| name.ends_with("/data.pkl")).map(String::from);
    let pickle = pickle.ok_or_else(|| damaged(&"it has no data.pkl"))?;
    let mut text = Vec::new();
    let stored = archive.by_name(&pickle).map_err(|cause| damaged(&cause))?;
    stored.take(room + 1).read_to_end(&mut text).map_err(|cause| damaged(&cause))?;
    if text.len() as u64 > room {
        return Err(format!("has a header larger than the limit of {MAX_HEADERS}"));
    }
    let Object::Dict(members) = unpickle(&text)? else {
        return Err("does not hold a dictionary of tensors; save the model's state_dict()".to_owned());
    };

    let (storages, mut entries) = (Path::new(pickle.trim_end_matches(".pkl")), Vec::new());
    for (name, value) in members.into_iter().filter(|(_, value)| is_tensor(value)) {
        // What is left out is of a type that no weight has, and is reported as missing if it is needed.
        let Ok(Some(info)) = value.into_tensor_info(name, storages) else { continue };
        let storage = archive.by_name(&info.path).map_err(|cause| damaged(&format_args!("{}: {cause}", info.path)))?;
        let (start, first) = (storage.data_start().unwrap_or(input.len), info.layout.start_offset() as u64);
        let bytes =
            info.layout.dims().iter().fold(info.dtype.size_in_bytes() as u64, |n, dim| n.saturating_mul(*dim as u64));
        let end = first.saturating_add(bytes);
        let dtype = dtype(&info);
        if storage.compression() != CompressionMethod::Stored
            || (dtype.is_ok() && (end > storage.size() || start.saturating_add(end) > input.len))
        {
            return Err(damaged(&format_args!("tensor {} is not all there", info.name)));
        }
        let entry = Entry { offset: start.saturating_add(first), dtype, shape: info.layout.dims().to_vec() };
        entries.push((info.name, entry));
    }
    Ok(Header { len: text.len() as u64, entries })
}

fn dtype(info: &TensorInfo) -> Result<DType, String> {
    match info.dtype {
        _ if !info.layout.is_contiguous() => Err("is not contiguous; save the model again as safetensors".to_owned()),
        candle_core::DType::F32 => Ok(DType::F32),
        candle_core::DType::BF16 => Ok(DType::Bf16),
        candle_core::DType::F16 => Ok(DType::F16),
        other => Err(format!("is {other:?}; expected F32, BF16 or F16")),
    }
}

fn unpickle(mut text: &[u8]) -> Result<Object, String> {
    // BINGET, LONG_BINGET, BINPUT and LONG_BINPUT copy the object on top of the stack.
    const COPIES: &[u8] = b"hjqr";
    let unreadable = |cause| format!("has a pickle that cannot be read: {cause}; save the model again as safetensors");
    let (mut stack, mut room) = (Stack::empty(), MAX_OBJECTS);
    loop {
        let copies = text.first().is_some_and(|code| COPIES.contains(code));
        if stack.read(&mut text).map_err(unreadable)? {
            return stack.finalize().map_err(unreadable);
        }
        let size = stack.stack().last().map_or(Some(0), |top| size(top, MAX_DEPTH));
        let left = size.and_then(|size| room.checked_sub(if copies { size } else { 0 }));
        room = left.ok_or("has a pickle past the limits on its size and nesting")?;
    }
}

/// In objects, or none if it is nested deeper than `depth`.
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

/// Whether it has all the arguments that candle takes for granted, of a tensor or of a parameter around one.
fn is_tensor(object: &Object) -> bool {
    let Object::Reduce { callable, args } = object else { return false };
    let (Object::Class { class_name, .. }, Object::Tuple(args)) = (&**callable, &**args) else { return false };
    match (class_name.as_str(), &args[..]) {
        ("_rebuild_parameter", [tensor, ..]) => is_tensor(tensor),
        ("_rebuild_tensor_v2", [Object::PersistentLoad(id), _, _, _, ..]) => {
            matches!(&**id, Object::Tuple(parts) if parts.len() >= 5)
        }
        _ => false,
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
            assert!(unpickle(&text).unwrap_err().contains("past the limits"));
        }
    }
}
