//! PyTorch's `.bin` files: a pickled dictionary of tensors, and the storages that it names.
//!
//! Since PyTorch 1.6 they are the members of a zip archive. In the legacy format they follow each other.
//! Each error is a phrase to follow the file's name.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use candle_core::pickle::Object;
use fthost_files::InputFile;
use fthost_types::Bytes;
use zip::{CompressionMethod, ZipArchive};

use super::header::{Entry, EntrySink, Form};
use super::layout::{Axis, Element};
use super::pickle::{TensorView, unpickle};

/// The size limit of a file's pickle, which is read whole.
const MAX_PICKLE: Bytes = Bytes::mib(2);

/// The pickle of a magic number, with which a file in the legacy format starts.
const LEGACY_MAGIC: [u8; 15] = *b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.";

/// What a file holds, in either format.
struct Contents {
    header_len: u64,
    tensors: Vec<(String, TensorView)>,
    /// The bytes that each storage takes in the file, by its key.
    storages: BTreeMap<String, Range<u64>>,
}

fn damaged(cause: impl Display) -> String {
    format!("is damaged: {cause}; download it again")
}

/// Hands each tensor to `sink`, and returns the size of the header in bytes.
pub(super) fn read_header(input: &InputFile, max_header_bytes: u64, sink: EntrySink) -> Result<u64, String> {
    let max_header_bytes = max_header_bytes.min(MAX_PICKLE.0);
    let mut start = [0; LEGACY_MAGIC.len()];
    let is_legacy = input.file.read_exact_at(&mut start, 0).is_ok() && start == LEGACY_MAGIC;
    let contents =
        if is_legacy { read_legacy(input, max_header_bytes) } else { read_archive(input, max_header_bytes) }?;

    for (name, view) in contents.tensors {
        let storage = contents.storages.get(&view.storage_key).filter(|bytes| bytes.end <= input.len);
        // A tensor that cannot be read is an error only if it is needed, unless it is of floats.
        let (dtype, offset) = match (view.stored_type(), storage.and_then(|storage| locate(&view, storage))) {
            (Some(dtype), Some(offset)) => (Ok(dtype), offset),
            (Some(dtype), None) if Element::of(dtype).is_some() => {
                return Err(damaged(format_args!("tensor {name} is not all there")));
            }
            _ => (Err(view.type_name.clone()), 0),
        };
        let axes = view.shape.iter().zip(&view.strides).map(|(&len, &stride)| Axis { len, stride });
        let axes = (!view.is_contiguous()).then(|| axes.collect());
        sink(&name, Entry { form: Form { dtype, shape: view.shape, axes }, offset })?;
    }
    Ok(contents.header_len)
}

/// Returns the position of a view's first element in the file, unless the view reaches past the end of its storage.
fn locate(view: &TensorView, storage: &Range<u64>) -> Option<u64> {
    let size = view.element_bytes()?;
    if view.storage_len()?.checked_mul(size)? as u64 > storage.end - storage.start {
        return None;
    }
    // With a stride of zero, a view has more elements than its storage, and their size may overflow.
    view.shape.iter().copied().try_fold(size, usize::checked_mul)?;
    storage.start.checked_add(view.first.checked_mul(size)? as u64)
}

/// Lists the tensors of a state dict. Any other member is left out, and is reported as missing if the model needs it.
fn tensors(state_dict: Object) -> Result<Vec<(String, TensorView)>, String> {
    let Object::Dict(members) = state_dict else {
        return Err("does not hold a dictionary of tensors; save the model's state_dict()".to_owned());
    };
    Ok(members.into_iter().filter_map(|(name, value)| Some((name.unicode().ok()?, TensorView::of(&value)?))).collect())
}

/// Reads the zip format, in which `data.pkl` is the state dict and `data/KEY` is each storage.
fn read_archive(input: &InputFile, max_header_bytes: u64) -> Result<Contents, String> {
    let mut archive = ZipArchive::new(BufReader::new(&input.file))
        .map_err(|_| "is cut short, or is not a file that PyTorch saved; download or save it again".to_owned())?;
    let pickle = archive.file_names().flatten().find(|name| name.ends_with("/data.pkl")).map(String::from);
    let pickle = pickle.ok_or_else(|| damaged("it has no data.pkl"))?;
    let mut text = Vec::new();
    archive.by_name(&pickle).map_err(damaged)?.take(max_header_bytes + 1).read_to_end(&mut text).map_err(damaged)?;
    if text.len() as u64 > max_header_bytes {
        return Err(format!("has a header larger than the limit of {MAX_PICKLE}"));
    }
    let tensors = tensors(unpickle(&mut &text[..])?)?;

    let mut storages = BTreeMap::new();
    for (_, view) in &tensors {
        let path = format!("{}/{}", pickle.trim_end_matches(".pkl"), view.storage_key);
        let member = archive.by_name(&path).map_err(|cause| damaged(format_args!("{path}: {cause}")))?;
        if let Some(start) = member.data_start()
            && member.compression() == CompressionMethod::Stored
        {
            storages.insert(view.storage_key.clone(), start..start.saturating_add(member.size()));
        }
    }
    Ok(Contents { header_len: text.len() as u64, tensors, storages })
}

/// Reads the legacy format.
///
/// After the magic number come four pickles: the format's version, facts about the machine, the state dict, and the
/// keys of the storages. Then each storage follows, as its count of elements in 8 bytes and the elements.
fn read_legacy(input: &InputFile, max_header_bytes: u64) -> Result<Contents, String> {
    let start = LEGACY_MAGIC.len() as u64;
    let mut text = vec![0; input.len.saturating_sub(start).min(max_header_bytes) as usize];
    input.file.read_exact_at(&mut text, start).map_err(damaged)?;
    let mut rest = &text[..];
    let mut next_pickle = || match unpickle(&mut rest) {
        Err(_) if rest.is_empty() => {
            Err(format!("is cut short, or has a header larger than the limit of {MAX_PICKLE}"))
        }
        object => object,
    };
    let _version = next_pickle()?;
    let _machine = next_pickle()?;
    let tensors = tensors(next_pickle()?)?;
    let Object::List(keys) = next_pickle()? else { return Err(damaged("it does not list its storages")) };
    let header_len = start + (text.len() - rest.len()) as u64;

    let element_bytes: BTreeMap<_, _> =
        tensors.iter().filter_map(|(_, view)| Some((&view.storage_key, view.element_bytes()?))).collect();
    let mut storages = BTreeMap::new();
    let mut position = header_len;
    for key in keys {
        let key = key.unicode().map_err(|_| damaged("a storage has no key"))?;
        let Some(size) = element_bytes.get(&key) else {
            return Err("holds data besides tensors of numbers; save the model again as safetensors".to_owned());
        };
        let mut count = [0; 8];
        input.file.read_exact_at(&mut count, position).map_err(|_| "is cut short; download it again")?;
        let first_byte = position + 8;
        position = first_byte.saturating_add(u64::from_le_bytes(count).saturating_mul(*size as u64));
        storages.insert(key, first_byte..position);
    }
    Ok(Contents { header_len, tensors, storages })
}
