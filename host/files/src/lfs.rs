//! Recognizes Git LFS pointers, which a clone has in place of its large files until they are pulled.

use fthost_types::{Error, Reason, Result};

/// The first bytes of a pointer, in the current and in the original version of the format.
const SIGNATURES: [&[u8]; 2] =
    [b"version https://git-lfs.github.com/spec/", b"version https://hawser.github.com/spec/"];

/// The format's limit on the size of a pointer.
pub(crate) const MAX_POINTER_BYTES: usize = 1024;

/// Refuses the file `name` if its whole `contents` are a Git LFS pointer.
pub fn refuse_lfs_pointer(contents: &[u8], name: &str) -> Result<()> {
    if is_pointer(contents) {
        let remedy = "run `git lfs pull` in its repository, or download the file itself";
        let message = format!("{name}: is a Git LFS pointer, not the real file; {remedy}");
        return Err(Error::invalid(Reason::BadFile, message));
    }
    Ok(())
}

pub(crate) fn is_pointer(contents: &[u8]) -> bool {
    contents.len() <= MAX_POINTER_BYTES && SIGNATURES.iter().any(|signature| contents.starts_with(signature))
}

#[cfg(test)]
mod tests {
    use fthost_types::{Bytes, Grants};

    use crate::{Files, read_text};

    const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";

    #[test]
    fn every_way_to_read_a_pointer_calls_it_one() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("pointer"), POINTER).unwrap();
        std::fs::write(root.path().join("long"), POINTER.repeat(20)).unwrap();
        let folder = Files::new(Grants::Everything).folder(root.path()).unwrap();
        for error in [
            folder.open("pointer").err(),
            folder.open_if_present("pointer").err(),
            read_text(POINTER.as_bytes(), "pointer", Bytes::mib(1)).err(),
        ] {
            assert!(error.unwrap().message.contains("pointer: is a Git LFS pointer"));
        }
        assert!(folder.open_unless_lfs_pointer("pointer").unwrap().is_none());
        assert!(folder.open_unless_lfs_pointer("long").unwrap().is_some() && folder.open("long").is_ok());
    }
}
