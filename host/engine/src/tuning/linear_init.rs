//! The first values of a linear layer, with the very numbers that PyTorch draws on a CPU.

use fthost_backend::{Buf, Device, Result};
use rand_mt::Mt;

/// PyTorch's generator after `set_seed`.
pub(super) struct LinearInit {
    random: Mt,
    /// The numbers to pass over before the next value. That happens inside an upload, which a dry run never calls.
    to_skip: usize,
}

impl LinearInit {
    pub fn new(seed: u64) -> Self {
        Self { random: Mt::new(seed as u32), to_skip: 0 }
    }

    /// Passes over the numbers of `count` values that PyTorch draws and we do not need.
    pub fn skip(&mut self, count: usize) {
        self.to_skip += count;
    }

    /// Fills `buf` with f32 that are uniform within ±1/√`inputs`.
    pub fn fill(&mut self, device: &mut Device, buf: Buf, inputs: usize) -> Result {
        let bound = 1.0 / (inputs as f32).sqrt();
        device.upload(buf, &mut |chunk| {
            for _ in 0..std::mem::take(&mut self.to_skip) {
                self.random.next_u32();
            }
            for bytes in chunk.as_chunks_mut().0 {
                let uniform = (self.random.next_u32() & 0xff_ffff) as f32 / 16_777_216.0;
                *bytes = (uniform * (2.0 * bound) - bound).to_le_bytes();
            }
            Ok(())
        })
    }
}
