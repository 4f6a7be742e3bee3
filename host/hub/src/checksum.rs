//! Checks a file against its ETag, which on the hub is a hash of its contents.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const BUFFER_BYTES: usize = 64 << 10;

/// The hash that a file should have, in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Checksum<'a> {
    /// The id of a file that is stored in Git: the SHA-1 of `blob <size>\0<contents>`.
    GitBlob(&'a str),
    /// The SHA-256 of a file that is stored in Git LFS or Xet.
    Sha256(&'a str),
}

impl<'a> Checksum<'a> {
    /// Recognizes the kind of hash by its length. Returns `None` for an ETag that is not a hash, as some mirrors give.
    pub fn of_etag(etag: &'a str) -> Option<Self> {
        let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        match etag.len() {
            40 if is_hex => Some(Self::GitBlob(etag)),
            64 if is_hex => Some(Self::Sha256(etag)),
            _ => None,
        }
    }

    /// Returns whether the file at `path` has this hash. It reads the whole file, and calls `on_progress` after each
    /// read.
    pub fn matches(self, path: &Path, on_progress: impl FnMut()) -> io::Result<bool> {
        let file = File::open(path)?;
        let (expected, found) = match self {
            Self::GitBlob(id) => {
                let header = format!("blob {}\0", file.metadata()?.len());
                (id, hex_digest(Sha1::new_with_prefix(header), file, on_progress)?)
            }
            Self::Sha256(hash) => (hash, hex_digest(Sha256::new(), file, on_progress)?),
        };
        Ok(found.eq_ignore_ascii_case(expected))
    }
}

fn hex_digest(mut hasher: impl Digest, mut file: File, mut on_progress: impl FnMut()) -> io::Result<String> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            count => hasher.update(&buffer[..count]),
        }
        on_progress();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etags_are_the_hashes_that_git_and_sha256sum_give() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let etags = [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
        ];
        for (contents, is_right) in [("hello\n", true), ("hellO\n", false)] {
            std::fs::write(&file, contents).unwrap();
            for etag in etags {
                assert_eq!(Checksum::of_etag(etag).unwrap().matches(file.path(), || {}).unwrap(), is_right);
            }
        }
        assert_eq!(Checksum::of_etag("5f3a-61b2"), None);
    }
}
