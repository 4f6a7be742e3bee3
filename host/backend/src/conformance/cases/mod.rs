//! The conformance cases, which run each operation on shapes that reach every edge of its kernels. A case returns the
//! buffers to compare.

mod attention;
mod decoding;
mod delta;
mod dora;
mod experts;
mod matmul;
mod quantized;
mod rope;
mod rowwise;
mod scan;

use super::Case;
use crate::{Buf, Result};

pub(super) type Run = fn(&mut Case) -> Result<Vec<Buf>>;

/// A case's name, which `fthost doctor` prints, the number of seeds to run it on, and its function.
type Entry = (&'static str, u32, Run);

pub(super) fn all_cases() -> impl Iterator<Item = Entry> {
    [
        matmul::CASES,
        quantized::CASES,
        attention::CASES,
        scan::CASES,
        delta::CASES,
        dora::CASES,
        experts::CASES,
        decoding::CASES,
        rope::CASES,
        rowwise::CASES,
    ]
    .into_iter()
    .flatten()
    .copied()
}
