//! `fthost data`: rows as they will be trained, and how long they are.

use fthost_data::{Datasets, Encoder, TokenFile};
use fthost_protocol::{Event, Lengths, ShownRow};
use fthost_types::Result;

use crate::link::Outbox;

const BANDS: usize = 8;

/// Sends the first `count`, in file order.
pub fn rows(outbox: &Outbox, data: &Datasets, encoder: &Encoder, count: u64, as_text: bool) -> Result<()> {
    for row in data.in_file_order().take(count.try_into().unwrap_or(usize::MAX)) {
        let example = data.train.read(row?)?;
        let shown = if as_text {
            let mut stretches = Vec::new();
            let mut done = 0;
            for run in example.labels.chunk_by(|a, b| a.is_some() == b.is_some()) {
                let text = encoder.tokenizer().decode_after(&example.ids[..done], &example.ids[done..][..run.len()])?;
                stretches.push((text, run[0].is_some()));
                done += run.len();
            }
            ShownRow::Text { tokens: done, stretches }
        } else {
            let labels = example.labels.iter().map(|label| label.map_or(-100, i64::from)).collect();
            ShownRow::Ids { input_ids: example.ids, labels }
        };
        outbox.event(Event::Row(shown));
    }
    Ok(())
}

pub fn lengths(Datasets { train, eval, .. }: &Datasets, cutoff_len: usize) -> Result<Lengths> {
    let each = |file: &TokenFile, index| file.row(index).map(|row| row.tokens);
    let longest = (0..train.rows()).try_fold(1, |most, index| each(train, index).map(|len| len.max(most)))?;
    let width = longest.div_ceil(BANDS);
    let mut bands: Vec<_> = (1..=longest.div_ceil(width)).map(|band| ((band * width).min(cutoff_len), 0)).collect();
    (0..train.rows())
        .try_for_each(|index| each(train, index).map(|len| bands[len.saturating_sub(1) / width].1 += 1))?;
    Ok(Lengths {
        rows: train.rows(),
        tokens: train.totals.tokens,
        trained: train.totals.trained,
        held_out: eval.rows(),
        bands,
    })
}
