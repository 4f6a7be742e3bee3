//! NEFTune, which adds noise to the embeddings in training.

use fthost_backend::{Buf, Device, Result, UniformNoise};

use crate::batch::Inputs;

/// LoRA's modules count their salts up from zero, and the value head has the last.
const SALT: u32 = u32::MAX - 1;

/// Adds uniform noise within ±alpha / √(row length · hidden) to `embeddings`, if the pass has any. Each row counts with
/// its own length, so its noise does not depend on the rest of the batch. The backward is the identity.
pub(crate) fn add_neftune_noise(device: &mut Device, inputs: &Inputs, embeddings: Buf) -> Result {
    let Some(alpha) = inputs.noise.neftune_alpha else { return Ok(()) };
    let mut start = 0;
    for &len in &inputs.row_lens {
        let tokens = start..start + len;
        let bound = alpha / (len as f32 * embeddings.cols() as f32).sqrt();
        let seeds = inputs.dropout_seeds.slice(tokens.clone());
        device.add_noise(embeddings.slice(tokens), UniformNoise { bound, seeds, salt: SALT })?;
        start += len;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use fthost_backend::{Cpu, DType, Kernels, Layout};

    use super::*;
    use crate::batch::{Batch, Noise, RowSeed};

    #[test]
    fn each_rows_noise_is_uniform_within_the_bound_of_its_own_length() {
        let hidden = 64;
        let lens = [100, 400];
        let mut batch = Batch::default();
        for (row, len) in (0..).zip(lens) {
            batch.push_row(&vec![0; len], std::iter::empty(), RowSeed { seed: 1, step: 0, row });
        }
        let layout = Layout { stack: 1 << 20, ..Layout::default() };
        let device: &mut Device = &mut Cpu::device(layout, 1, Kernels::fastest()).unwrap();
        let mut inputs = batch.upload(device).unwrap();
        inputs.noise = Noise { dropout: false, neftune_alpha: Some(8.0) };
        let embeddings = device.push_zeroed([500, hidden], DType::F32).unwrap();
        add_neftune_noise(device, &inputs, embeddings).unwrap();

        for (tokens, bound) in [(0..100, 0.1), (100..500, 0.05)] {
            let noise = device.read(embeddings.slice(tokens)).unwrap();
            let mut quarters = [0.0_f32; 4];
            for value in &noise {
                assert!(value.abs() <= bound, "{value} is past {bound}");
                quarters[((value / bound + 1.0) * 2.0) as usize] += 1.0 / noise.len() as f32;
            }
            assert!(quarters.iter().all(|share| (share - 0.25).abs() < 0.02), "{quarters:?}");
        }
    }
}
