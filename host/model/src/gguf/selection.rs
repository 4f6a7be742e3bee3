//! Picks and reorders the rows or the columns of a matrix.

/// A rule that gives, for each row of a matrix in the file, the row of the model's matrix that it holds.
/// It serves for columns in the same way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Selection {
    All,
    /// The rows `first`, `first + step`, and so on.
    Strided {
        first: usize,
        step: usize,
    },
    /// The rows from `first` on are taken as an array of [any, outer, inner, run], and become [any, inner, outer, run].
    Transposed {
        first: usize,
        outer: usize,
        inner: usize,
        run: usize,
    },
}

impl Selection {
    pub fn source_of(self, index: usize) -> usize {
        match self {
            Self::Strided { first, step } => first + index * step,
            Self::Transposed { first, outer, inner, run } if index >= first => {
                let in_group = (index - first) % (outer * inner * run);
                let group_start = index - in_group;
                let outer_index = in_group / run % outer;
                let inner_index = in_group / run / outer;
                group_start + (outer_index * inner + inner_index) * run + in_group % run
            }
            Self::All | Self::Transposed { .. } => index,
        }
    }
}
