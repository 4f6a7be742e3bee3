//! Where a tensor's values come from: a file, a quantized tensor, a function, or other tensors in a new arrangement.

use std::io;
use std::ops::Range;

use fthost_backend::{DType, MXFP4_BLOCK, Quantization};

use super::packed::{Mxfp4Tensor, PackedTensor};
use super::raw::FloatTensor;
use super::tensor::{HashSink, Tensor};
use super::transposer::Transposer;

/// A function that fills a slice with a tensor's values from an index on.
type Compute<'a> = dyn Fn(usize, &mut [f32]) -> io::Result<()> + 'a;

pub(super) enum Source<'a> {
    Floats(FloatTensor<'a>),
    Packed(Box<PackedTensor<'a>>),
    /// `inner` with its last two axes swapped.
    Transposed {
        inner: Box<Tensor<'a>>,
        transposer: Transposer<f32>,
    },
    /// `inner` with the rows of each of its matrices in another order.
    Reordered {
        inner: Box<Tensor<'a>>,
        cols: usize,
        order: Vec<usize>,
    },
    /// The elements of several tensors, one after another.
    Joined(Vec<Tensor<'a>>),
    /// Values that no file holds.
    Computed(Box<Compute<'a>>),
}

/// Returns the row of a tensor that lies at `row` once each matrix's rows are put in `order`.
fn original_row(order: &[usize], row: usize) -> usize {
    row - row % order.len() + order[row % order.len()]
}

impl Source<'_> {
    /// Fills `into` with the values from `first` on. `hash_sink` sees the stored bytes of floats, and the values of a
    /// source that reads more than it is asked for.
    pub fn read_values(&self, mut first: usize, mut into: &mut [f32], hash_sink: HashSink) -> io::Result<()> {
        match self {
            Self::Floats(floats) => {
                let dtype = floats.element.dtype();
                let mut stored = vec![0; into.len() * dtype.size()];
                floats.read(first, &mut stored)?;
                hash_sink(&stored);
                dtype.convert(&stored, DType::F32, bytemuck::cast_slice_mut(into));
            }
            Self::Packed(packed) => {
                packed.read_values(first, into)?;
                hash_sink(bytemuck::cast_slice(into));
            }
            Self::Transposed { inner, transposer } => {
                transposer.read(first, into, &|first, into| inner.read_values(first, into, &mut |_| {}))?;
                hash_sink(bytemuck::cast_slice(into));
            }
            Self::Reordered { inner, cols, order } => {
                while !into.is_empty() {
                    let col = first % cols;
                    let (now, later) = into.split_at_mut(into.len().min(cols - col));
                    inner.read_values(original_row(order, first / cols) * cols + col, now, hash_sink)?;
                    first += now.len();
                    into = later;
                }
            }
            Self::Computed(compute) => {
                compute(first, into)?;
                hash_sink(bytemuck::cast_slice(into));
            }
            Self::Joined(parts) => {
                for part in parts {
                    let (now, later) = into.split_at_mut(into.len().min(part.elements.saturating_sub(first)));
                    part.read_values(first, now, hash_sink)?;
                    first = first.saturating_sub(part.elements);
                    into = later;
                }
            }
        }
        Ok(())
    }
}

impl<'a> Tensor<'a> {
    /// Makes a tensor of the same elements, whose `source` arranges this one's anew.
    fn wrapped(self, source: impl FnOnce(Box<Self>) -> Source<'a>) -> Self {
        let Self { name, file, dtype, elements, .. } = self;
        Self { name, file, dtype, elements, deltas: Vec::new(), source: source(Box::new(self)) }
    }

    /// Swaps the last two axes, whose lengths are `shape`. The result is fast only if it is read in rising order.
    pub fn transposed(mut self, shape: [usize; 2]) -> Self {
        if self.deltas.is_empty() {
            if let Source::Transposed { inner, .. } = self.source {
                return *inner;
            }
            if let Source::Packed(packed) = &mut self.source
                && packed.try_transpose()
            {
                return self;
            }
        }
        self.wrapped(|inner| Source::Transposed { inner, transposer: Transposer::new(shape) })
    }

    /// Reorders the rows of each matrix, which have `cols` elements. Row r of the result is the row `order[r]`.
    pub(crate) fn with_row_order(self, cols: usize, order: &[usize]) -> Self {
        self.wrapped(|inner| Source::Reordered { inner, cols, order: order.to_vec() })
    }

    /// Joins tensors end to end. Messages name the first, and there is no result without one.
    pub(crate) fn joined(parts: Vec<Self>) -> Option<Self> {
        let &Self { name, file, dtype, .. } = parts.first()?;
        let elements = parts.iter().map(|part| part.elements).sum();
        Some(Self { name, file, dtype, elements, deltas: Vec::new(), source: Source::Joined(parts) })
    }

    /// Appends `count` elements, which `compute` gives as they are read. It counts their indices from zero.
    pub(crate) fn extended(self, count: usize, compute: impl Fn(usize, &mut [f32]) -> io::Result<()> + 'a) -> Self {
        let Self { name, file, dtype, elements, .. } = self;
        let of_source = |elements, source| Self { name, file, dtype, elements, deltas: Vec::new(), source };
        let more = of_source(count, Source::Computed(Box::new(compute)));
        of_source(elements + count, Source::Joined(vec![self, more]))
    }

    /// Whether the files hold this tensor quantized.
    pub(crate) fn is_stored_quantized(&self) -> bool {
        match &self.source {
            Source::Floats(_) | Source::Computed(_) => false,
            Source::Packed(_) => true,
            Source::Transposed { inner, .. } | Source::Reordered { inner, .. } => inner.is_stored_quantized(),
            Source::Joined(parts) => parts.iter().any(Self::is_stored_quantized),
        }
    }

    /// Whether a merged adapter changes this tensor.
    pub(crate) fn has_deltas(&self) -> bool {
        let inner_has_deltas = match &self.source {
            Source::Floats(_) | Source::Packed(_) | Source::Computed(_) => false,
            Source::Transposed { inner, .. } | Source::Reordered { inner, .. } => inner.has_deltas(),
            Source::Joined(parts) => parts.iter().any(Self::has_deltas),
        };
        inner_has_deltas || !self.deltas.is_empty()
    }

    /// The quantization in which the stored codes can be uploaded as they are, if there is one.
    pub(crate) fn packed_as(&self) -> Option<Quantization> {
        match &self.source {
            _ if !self.deltas.is_empty() => None,
            Source::Packed(packed) => Some(packed.kind()),
            Source::Reordered { inner, .. } => inner.packed_as().filter(|kind| kind.has_row_groups()),
            _ => None,
        }
    }

    /// Reads the `index`-th group of a tensor for which [`Self::packed_as`] has an answer.
    pub(super) fn read_group(&self, index: usize, group: &mut [u8], hash_sink: HashSink) -> io::Result<()> {
        match &self.source {
            Source::Packed(packed) => packed.read_group(index, group, hash_sink),
            Source::Reordered { inner, order, .. } => inner.read_group(original_row(order, index), group, hash_sink),
            _ => Err(io::Error::other("it is not stored quantized")),
        }
    }

    fn as_mxfp4(&self) -> Option<&Mxfp4Tensor<'a>> {
        match &self.source {
            _ if !self.deltas.is_empty() => None,
            Source::Packed(packed) => packed.as_mxfp4(),
            Source::Transposed { inner, .. } => inner.as_mxfp4(),
            _ => None,
        }
    }

    /// Whether the values are stored as MXFP4, and no adapter is merged into them.
    pub fn is_mxfp4(&self) -> bool {
        self.as_mxfp4().is_some()
    }

    /// Reads a range of the blocks of such a tensor in their stored order, which is [experts, out, in / 32]. Returns
    /// their codes, 16 bytes each, and their scales, one byte each.
    pub fn mxfp4_blocks(&self, blocks: Range<usize>) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let stored = self.as_mxfp4().ok_or_else(|| io::Error::other("it is not stored as MXFP4"))?;
        let mut codes = vec![0; blocks.len() * MXFP4_BLOCK / 2];
        let mut scales = vec![0; blocks.len()];
        stored.read_blocks(blocks.start, &mut codes, &mut scales)?;
        Ok((codes, scales))
    }
}
