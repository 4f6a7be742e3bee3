//! A sink for bytes that keeps only their hash, for the parts of a fingerprint that are too large to store.

use std::hash::Hasher;
use std::io::{self, Write};

use twox_hash::XxHash3_64;

pub struct HashWriter(pub XxHash3_64);

impl Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
