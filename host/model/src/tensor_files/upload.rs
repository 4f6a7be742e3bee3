//! Streams a tensor from its file into a device's buffer, and converts, transposes or quantizes it on the way.

use std::io::{self, Read};

use fthost_backend::{Buf, DType, Device, Fill, Quantization, chunk_ranges};
use fthost_types::Result;
use rayon::prelude::*;

use super::tensor::{HashSink, Tensor};
use crate::error::device_error;

/// The number of elements that are quantized at a time, by all threads together.
const QUANTIZED_CHUNK_ELEMENTS: usize = 1 << 19;

impl Tensor<'_> {
    /// Fills `buf`, in its type. Nothing is read unless the device asks, so a dry run reads nothing.
    pub(crate) fn upload(&self, device: &mut Device, buf: Buf, hash_sink: HashSink) -> Result<()> {
        if let DType::Quantized(kind) = buf.dtype() {
            if self.packed_as() == Some(kind) {
                return self.upload_packed(device, buf, kind, hash_sink);
            }
            let mut quantizer = Quantizer {
                tensor: self,
                kind,
                cols: buf.cols(),
                hash_sink,
                elements_done: 0,
                mean_scale: 0.0,
                values: Vec::new(),
                encoded: io::Cursor::default(),
            };
            return self.upload_with(device, buf, &mut |piece| quantizer.read_exact(piece));
        }
        let mut elements_done = 0;
        self.upload_with(device, buf, &mut |piece| {
            self.read(elements_done, buf.dtype(), piece, hash_sink)?;
            elements_done += piece.len() / buf.dtype().size();
            Ok(())
        })
    }

    /// Fills `buf` with the stored codes and scales.
    fn upload_packed(&self, device: &mut Device, buf: Buf, kind: Quantization, hash_sink: HashSink) -> Result<()> {
        let mut group = io::Cursor::new(Vec::new());
        let mut groups_done = 0;
        self.upload_with(device, buf, &mut |mut piece| {
            while !piece.is_empty() {
                if group.position() == group.get_ref().len() as u64 {
                    group.get_mut().resize(kind.group_bytes(buf.cols()), 0);
                    self.read_group(groups_done, group.get_mut(), hash_sink)?;
                    group.set_position(0);
                    groups_done += 1;
                }
                let len = group.read(piece)?;
                piece = &mut piece[len..];
            }
            Ok(())
        })
    }

    /// Fills a buffer of f32 with the transpose of a small tensor.
    pub(crate) fn upload_transposed(&self, device: &mut Device, buf: Buf, hash_sink: HashSink) -> Result<()> {
        self.upload_derived(device, buf, hash_sink, |values, at| values[at % buf.cols() * buf.rows() + at / buf.cols()])
    }

    /// Fills a buffer of f32 with one more than each value of a small tensor.
    pub(crate) fn upload_plus_one(&self, device: &mut Device, buf: Buf, hash_sink: HashSink) -> Result<()> {
        self.upload_derived(device, buf, hash_sink, |values, at| 1.0 + values[at])
    }

    /// Fills a buffer of f32. `derive` gets all of the tensor's values, and an element's index in the buffer.
    fn upload_derived(
        &self,
        device: &mut Device,
        buf: Buf,
        hash_sink: HashSink,
        derive: impl Fn(&[f32], usize) -> f32,
    ) -> Result<()> {
        let mut values = Vec::new();
        let mut elements_done = 0;
        self.upload_with(device, buf, &mut |piece| {
            if elements_done == 0 {
                self.read_f32(0..self.elements, &mut values, hash_sink)?;
            }
            for bytes in piece.as_chunks_mut().0 {
                *bytes = derive(&values, elements_done).to_le_bytes();
                elements_done += 1;
            }
            Ok(())
        })
    }

    /// Uploads what `fill` gives, and names this tensor if reading it fails.
    fn upload_with(&self, device: &mut Device, buf: Buf, fill: Fill) -> Result<()> {
        device.upload(buf, fill).map_err(|error| match error {
            fthost_backend::Error::Transfer(cause) => self.read_error(&cause),
            other => device_error(other),
        })
    }
}

/// A reader of the bytes of a tensor's quantized groups.
struct Quantizer<'a> {
    tensor: &'a Tensor<'a>,
    kind: Quantization,
    cols: usize,
    hash_sink: HashSink<'a>,
    elements_done: usize,
    /// The mean scale of the tensor's blocks, which double quantization subtracts from each scale.
    mean_scale: f32,
    /// The current chunk, before and after quantization.
    values: Vec<f32>,
    encoded: io::Cursor<Vec<u8>>,
}

impl Quantizer<'_> {
    fn encode_next_chunk(&mut self) -> io::Result<()> {
        let kind = self.kind;
        let total = self.tensor.elements;
        let group_values = kind.group_values(self.cols);
        let group_bytes = kind.group_bytes(self.cols);
        let chunk_elements = QUANTIZED_CHUNK_ELEMENTS.next_multiple_of(group_values);
        // The mean needs a pass over the whole tensor before anything can be encoded. That pass is not hashed.
        if self.elements_done == 0 && kind == Quantization::Nf4Double {
            let mut mean_scale = 0.0;
            for range in chunk_ranges(0..total, chunk_elements) {
                self.tensor.read_f32(range, &mut self.values, &mut |_| {})?;
                mean_scale += Quantization::share_of_mean(&self.values, total);
            }
            self.mean_scale = mean_scale as f32;
        }
        let range = self.elements_done..total.min(self.elements_done + chunk_elements);
        self.tensor.read_f32(range, &mut self.values, self.hash_sink)?;
        self.elements_done += self.values.len();

        self.encoded.set_position(0);
        let encoded = self.encoded.get_mut();
        encoded.resize(self.values.len().div_ceil(group_values) * group_bytes, 0);
        let mean_scale = self.mean_scale;
        let groups = self.values.par_chunks(group_values).zip(encoded.par_chunks_mut(group_bytes));
        groups.for_each(|(values, group)| kind.encode(values, mean_scale, group));
        Ok(())
    }
}

impl Read for Quantizer<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.encoded.position() == self.encoded.get_ref().len() as u64 {
            self.encode_next_chunk()?;
        }
        self.encoded.read(into)
    }
}
