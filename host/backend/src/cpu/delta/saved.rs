//! Keeps a task's matrices in one row of an f32 buffer, for as long as its thread's scratch is needed for others.

use crate::cpu::scratch::ScratchMatrix;
use crate::cpu::view::{View, ViewMut};

/// The place of a matrix, whose rows lie end to end in one row of a buffer.
#[derive(Clone, Copy)]
pub struct Slot {
    pub row: usize,
    pub start: usize,
    pub shape: [usize; 2],
}

impl Slot {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.shape[0] * self.shape[1]
    }

    #[inline(always)]
    pub fn view(self, buffer: View) -> View {
        View::of(buffer.row_slice(self.row, self.start, self.len()), self.shape, self.shape[1])
    }

    #[inline(always)]
    pub fn store(self, buffer: &mut ViewMut, matrix: View) {
        let [rows, cols] = self.shape;
        for row in 0..rows {
            buffer.store(self.row, self.start + row * cols, matrix.row_slice(row, 0, cols));
        }
    }

    #[inline(always)]
    pub fn load(self, buffer: View, matrix: &mut ScratchMatrix) {
        let [rows, cols] = self.shape;
        for row in 0..rows {
            buffer.load(self.row, self.start + row * cols, matrix.row(row));
        }
    }

    /// Fills the slot with zeros. It overwrites `room`, which has the slot's shape.
    #[inline(always)]
    pub fn clear(self, buffer: &mut ViewMut, room: &mut ScratchMatrix) {
        room.values.fill(0.0);
        self.store(buffer, room.view());
    }
}
