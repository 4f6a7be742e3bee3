//! Greedy bin packing. It packs examples into rows, and rows into micro-batches.

/// Packs items of these lengths into bins of at most `capacity`, and returns the indices of each bin's items.
///
/// Each bin takes the longest item that still fits, until none does. This is LLaMA-Factory's `greedy_knapsack`.
/// Items of length zero are left out. An item that is longer than `capacity` gets a bin of its own.
pub fn pack(lens: impl IntoIterator<Item = usize>, capacity: usize) -> Vec<Vec<usize>> {
    let lens: Vec<_> = lens.into_iter().collect();
    let mut waiting: Vec<_> = (0..lens.len()).filter(|item| lens[*item] > 0).collect();
    waiting.sort_by_key(|item| lens[*item]);

    let mut bins = Vec::new();
    while let Some(longest) = waiting.pop() {
        let mut bin = vec![longest];
        let mut free = capacity.saturating_sub(lens[longest]);
        while let Some(longest_fitting) = waiting.partition_point(|item| lens[*item] <= free).checked_sub(1) {
            let item = waiting.remove(longest_fitting);
            free -= lens[item];
            bin.push(item);
        }
        bins.push(bin);
    }
    bins
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_fill_each_bin_without_passing_it() {
        assert_eq!(pack([3, 10, 0, 6, 4, 7], 10), [vec![1], vec![5, 0], vec![3, 4]]);
    }
}
