//! Splits a batch over the ranks, and each rank's share into micro-batches that stay inside the plan.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fthost_model::{Batch, Label, RowSeed};
use fthost_types::{RankInfo, Result, pack};

use crate::objectives::{BatchSize, LabelPosition, Objective};
use crate::rows::{RowLogProbs, Rows};

/// How one rank works through a batch.
pub(crate) struct Shard<'a> {
    rows: &'a dyn Rows,
    is_own: Vec<bool>,
    micro_batch_tokens: usize,
    /// The indices of the rows in each micro-batch.
    pub micro_batches: Vec<Vec<usize>>,
}

/// One micro-batch on the host.
pub(crate) struct MicroBatch {
    pub batch: Batch,
    /// For each row in order: its index in the whole batch, and its number of predicted labels.
    rows: Vec<(usize, usize)>,
}

impl<'a> Shard<'a> {
    pub fn new(rows: &'a dyn Rows, rank_info: RankInfo, micro_batch_tokens: usize) -> Self {
        Self::of_groups(rows, 1, rank_info, micro_batch_tokens)
    }

    /// Keeps each group of `group_size` consecutive rows on one rank and in one micro-batch. A group that is too long
    /// for that is listed by itself, and must be run [one row at a time](Self::fits).
    pub fn of_groups(rows: &'a dyn Rows, group_size: usize, rank_info: RankInfo, micro_batch_tokens: usize) -> Self {
        let rows_of = |group: usize| group * group_size..(group + 1) * group_size;
        let len_of = |group| rows_of(group).map(|index| rows.size(index).tokens).sum();
        let lens: Vec<usize> = (0..rows.count() / group_size).map(len_of).collect();
        let is_own_group = rows_of_rank(&lens, rank_info);
        // `pack` leaves out items of length zero.
        let own_lens = lens.into_iter().zip(&is_own_group).map(|(len, is_own)| if *is_own { len } else { 0 });
        let packed_groups = pack(own_lens, micro_batch_tokens);
        Self {
            rows,
            is_own: (0..rows.count()).map(|index| is_own_group[index / group_size]).collect(),
            micro_batch_tokens,
            micro_batches: packed_groups.into_iter().map(|bin| bin.into_iter().flat_map(rows_of).collect()).collect(),
        }
    }

    /// Whether the rows with these `indices` fit in one micro-batch.
    pub fn fits(&self, indices: &[usize]) -> bool {
        indices.iter().map(|index| self.rows.size(*index).tokens).sum::<usize>() <= self.micro_batch_tokens
    }

    /// The size of the whole batch, over all ranks.
    pub fn batch_size(&self) -> BatchSize {
        let labels: usize = (0..self.rows.count()).map(|index| self.rows.size(index).labels).sum();
        BatchSize { rows: self.rows.count() as u64, labels: labels as u64 }
    }

    /// Reads the rows with these `indices`. Each label gets the objective's weight divided by `denominator`.
    /// `first_row` seeds the dropout of the batch's row 0, and later rows count on from it, so a row's mask does not
    /// depend on its rank or its micro-batch.
    pub fn read(
        &self,
        indices: &[usize],
        objective: &dyn Objective,
        denominator: f32,
        first_row: RowSeed,
    ) -> Result<MicroBatch> {
        let mut micro_batch = MicroBatch { batch: Batch::default(), rows: Vec::new() };
        for &index in indices {
            let row = self.rows.read(index)?;
            let row_labels = self.rows.size(index).labels;
            let labels = row.labels.iter().enumerate().map(|(token, label)| {
                let position = LabelPosition { row: index, token, row_labels };
                label.map(|id| Label { id, weight: objective.weight(position) / denominator })
            });
            let seed = RowSeed { row: first_row.row + index as u64, ..first_row };
            micro_batch.batch.push_row(&row.ids, labels, seed);
            micro_batch.batch.split_last_row(&row.packed_lens, row.isolate_packed);
            micro_batch.rows.push((index, row.labels.iter().skip(1).flatten().count()));
        }
        Ok(micro_batch)
    }

    /// Works like [`Self::read`] for the value head, which scores the last token of each row and reads no label.
    pub fn read_rewarded(&self, indices: &[usize], first_row: RowSeed) -> Result<MicroBatch> {
        let mut micro_batch = MicroBatch { batch: Batch::default(), rows: Vec::new() };
        for &index in indices {
            let seed = RowSeed { row: first_row.row + index as u64, ..first_row };
            micro_batch.batch.push_rewarded_row(&self.rows.read(index)?.ids, seed);
            micro_batch.rows.push((index, 1));
        }
        Ok(micro_batch)
    }

    /// Returns an empty list for each of this rank's rows, for [`MicroBatch::store_log_probs`] to fill.
    pub fn blank_log_probs(&self) -> Vec<RowLogProbs> {
        self.is_own.iter().map(|is_own| is_own.then(Vec::new)).collect()
    }
}

impl MicroBatch {
    /// Splits the micro-batch's `log_probs` by row, and puts each row's at its index in the whole batch.
    pub fn store_log_probs(&self, log_probs: Vec<f32>, by_row: &mut [RowLogProbs]) {
        for (&(index, _), of_row) in self.rows.iter().zip(self.split_by_row(log_probs)) {
            by_row[index] = Some(of_row);
        }
    }

    /// Splits a list with a value for each scored token into a list for each row, in the micro-batch's order.
    pub fn split_by_row(&self, values: Vec<f32>) -> Vec<Vec<f32>> {
        let mut values = values.into_iter();
        self.rows.iter().map(|(_, scored)| values.by_ref().take(*scored).collect()).collect()
    }
}

/// Says for each row whether this rank takes it. Rows go, longest first, to the rank with the fewest tokens so far.
fn rows_of_rank(lens: &[usize], rank_info: RankInfo) -> Vec<bool> {
    let mut longest_first: Vec<_> = (0..lens.len()).collect();
    longest_first.sort_by_key(|row| Reverse(lens[*row]));
    let mut least_loaded: BinaryHeap<_> = (0..rank_info.world_size).map(|rank| Reverse((0, rank))).collect();
    let mut is_own = vec![false; lens.len()];
    for row in longest_first {
        if let Some(Reverse((tokens, rank))) = least_loaded.peek_mut().as_deref_mut() {
            *tokens += lens[row];
            is_own[row] = *rank == rank_info.rank;
        }
    }
    is_own
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_about_the_same_tokens_and_each_row_goes_to_one_rank() {
        let share = |rank| rows_of_rank(&[10, 500, 0, 200, 290], RankInfo { rank, world_size: 2 });
        assert_eq!(share(0), [false, true, true, false, false]);
        assert_eq!(share(1), [true, false, false, true, true]);
    }
}
