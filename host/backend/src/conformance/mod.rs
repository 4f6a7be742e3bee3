//! Compares a device with the `Candle` backend, operation by operation. The tests and `fthost doctor` both run this.

mod cases;

use rand_mt::Mt;

use self::cases::{Run, all_cases};
use crate::{Buf, Candle, DType, Device, Error, Layout, Operand, Quantization, Region, Result};

/// A result whose error describes a fault to the user.
pub type Verdict<T> = std::result::Result<T, String>;

/// The arena that a device needs for the checks.
pub const LAYOUT: Layout = Layout { frozen: 0, stack: 32 << 20, offload: 0 };

/// The activations' types, each with its tolerance as a share of an output's largest value.
const PRECISIONS: [(DType, f32); 2] = [(DType::F32, 1e-5), (DType::Bf16, 1e-2)];

/// The canary value that fills the gaps between buffers, to catch writes past their ends. It is exact in bf16.
const GUARD: f32 = 48.5;

/// One run of a test case. It builds the same inputs on any device, from a seed.
struct Case<'a> {
    device: &'a mut Device,
    random: Mt,
    /// The activations' type.
    dtype: DType,
    guards: Vec<Buf>,
    /// The first failure to place an input.
    failure: Option<Error>,
}

impl Case<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.next_u32() as usize % choices.len()]
    }

    /// Pushes `bytes`, with a guard that starts right after them.
    fn place(&mut self, shape: [usize; 2], dtype: DType, bytes: &[u8]) -> Buf {
        let mut place = || {
            let buf = self.device.push(shape, dtype)?;
            let gap = self.device.push([1, 64], DType::Bf16)?;
            let guard_len = (gap.bytes().end - buf.bytes().end) / 2;
            let guard = Buf::at(Region::Stack, buf.bytes().end, [1, guard_len], DType::Bf16);
            self.device.write(buf, bytes)?;
            self.device.write(guard, &vec![half::bf16::from_f32(GUARD); guard.cols])?;
            self.guards.push(guard);
            Ok(buf)
        };
        place().unwrap_or_else(|error| {
            self.failure.get_or_insert(error);
            Buf::at(Region::Stack, 0, shape, dtype)
        })
    }

    /// Pushes random values between `-spread` and `spread`.
    fn floats(&mut self, shape: [usize; 2], dtype: DType, spread: f32) -> Buf {
        let random = |_| spread * (self.random.next_u32() as f32 / 2_147_483_648.0 - 1.0);
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(random).collect();
        self.converted(shape, dtype, &values)
    }

    /// Pushes a random weight whose magnitudes differ from block to block, so that a wrong scale shows.
    fn uneven_weight(&mut self, shape: [usize; 2], dtype: DType) -> Buf {
        let random = |at: usize| (self.random.next_u32() as f32 / 2e9 - 1.0) / (1 + at / 50 % 7) as f32;
        let values: Vec<_> = (0..shape[0] * shape[1]).map(random).collect();
        self.converted(shape, dtype, &values)
    }

    fn constant(&mut self, value: f32) -> Buf {
        self.converted([1, 1], self.dtype, &[value])
    }

    /// Pushes `values`, converted or quantized to `dtype`.
    fn converted(&mut self, shape: [usize; 2], dtype: DType, values: &[f32]) -> Buf {
        self.place(shape, dtype, &encoded(values, shape[1], dtype))
    }

    fn activations<const N: usize>(&mut self, shape: [usize; 2]) -> [Buf; N] {
        std::array::from_fn(|_| self.floats(shape, self.dtype, 2.0))
    }

    /// Pushes one matrix of activations, and returns it with its consecutive ranges of columns, which are strided.
    /// Only the whole can be read back.
    fn side_by_side<const N: usize>(&mut self, rows: usize, widths: [usize; N]) -> (Buf, [Buf; N]) {
        let [whole] = self.activations([rows, widths.iter().sum()]);
        (whole, whole.split_columns(widths))
    }

    fn column(&mut self, ids: &[u32]) -> Buf {
        self.place([ids.len(), 1], DType::U32, bytemuck::cast_slice(ids))
    }

    /// Pushes each token's position in its row.
    fn positions(&mut self, row_lens: &[usize]) -> Buf {
        self.column(&row_lens.iter().flat_map(|len| 0..*len as u32).collect::<Vec<_>>())
    }

    fn ids(&mut self, count: usize, below: usize) -> Buf {
        let ids: Vec<u32> = (0..count).map(|_| self.random.next_u32() % below as u32).collect();
        self.column(&ids)
    }

    /// Pushes a random operand of this shape, which may be stored transposed.
    fn operand(&mut self, [rows, cols]: [usize; 2], dtype: DType) -> Operand {
        if self.pick(&[true, false]) {
            self.floats([cols, rows], dtype, 1.0).t()
        } else {
            self.floats([rows, cols], dtype, 1.0).n()
        }
    }
}

/// Returns the bytes of a matrix of `cols` columns that holds `values`, converted or quantized to `dtype`.
pub(crate) fn encoded(values: &[f32], cols: usize, dtype: DType) -> Vec<u8> {
    let mut bytes = vec![0_u8; dtype.bytes(values.len(), cols)];
    if let DType::Quantized(kind) = dtype {
        let mean = Quantization::share_of_mean(values, values.len()) as f32;
        let groups = values.chunks(kind.group_values(cols)).zip(bytes.chunks_mut(kind.group_bytes(cols)));
        groups.for_each(|(values, group)| kind.encode(values, mean, group));
    } else {
        DType::F32.convert(bytemuck::cast_slice(values), dtype, &mut bytes);
    }
    bytes
}

/// Runs one case, checks its guards, and returns its outputs.
fn outputs(device: &mut Device, run: Run, seed: u32, dtype: DType) -> Verdict<Vec<Vec<f32>>> {
    device.scope(|device| {
        let mut case = Case { device, random: Mt::new(seed), dtype, guards: Vec::new(), failure: None };
        let ran = run(&mut case);
        let Case { device, guards, failure, .. } = case;
        let mut read = |bufs: Vec<Buf>| bufs.into_iter().map(|buf| device.read(buf)).collect::<Result<Vec<_>>>();
        if let Some(error) = failure {
            return Err(error.to_string());
        }
        let found = ran.and_then(&mut read).map_err(|error| error.to_string())?;
        let guards = read(guards).map_err(|error| error.to_string())?;
        match guards.iter().position(|guard| guard.iter().any(|value| *value != GUARD)) {
            Some(index) => Err(format!("wrote past the end of buffer {index}")),
            None => Ok(found),
        }
    })
}

/// Returns the first index at which `found` is further from `expected` than `tolerance` times the largest expected
/// magnitude.
pub(crate) fn first_difference(found: &[f32], expected: &[f32], tolerance: f32) -> Option<usize> {
    let limit = tolerance * expected.iter().fold(0.1_f32, |largest, value| largest.max(value.abs()));
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).position(|gap| gap.is_nan() || gap > limit)
}

/// Each case's name, with its first fault if it has one.
pub type Verdicts = Vec<(&'static str, Verdict<()>)>;

/// Runs every case on `device`.
pub fn check(device: &mut Device) -> Verdicts {
    check_matching(device, "")
}

/// Works like [`check`], but runs only the cases whose names contain `filter`.
pub fn check_matching(device: &mut Device, filter: &str) -> Verdicts {
    check_each(&mut [device], filter).remove(0)
}

/// Works like [`check_matching`] on each of `devices`. Candle takes most of the time, and runs only once for them all.
pub fn check_each(devices: &mut [&mut Device], filter: &str) -> Vec<Verdicts> {
    let mut candle = Candle::device(LAYOUT);
    let mut found = vec![Verdicts::new(); devices.len()];
    for (name, seeds, run) in all_cases().filter(|(name, _, _)| name.contains(filter)) {
        for (verdicts, verdict) in found.iter_mut().zip(check_case(devices, &mut candle, run, seeds)) {
            verdicts.push((name, verdict));
        }
    }
    found
}

/// Runs one case in every precision, with every seed below `seeds`. A device stops at its first fault.
fn check_case(devices: &mut [&mut Device], candle: &mut Device, run: Run, seeds: u32) -> Vec<Verdict<()>> {
    let mut verdicts = vec![Ok(()); devices.len()];
    for (dtype, tolerance) in PRECISIONS {
        for seed in 0..seeds {
            let expected = outputs(candle, run, seed, dtype);
            for (device, verdict) in devices.iter_mut().zip(&mut verdicts).filter(|(_, verdict)| verdict.is_ok()) {
                let compared = match &expected {
                    Ok(expected) => compare(device, expected, run, seed, dtype, tolerance),
                    Err(fault) => Err(fault.clone()),
                };
                *verdict = compared.map_err(|fault| format!("{dtype:?}, seed {seed}: {fault}"));
            }
        }
    }
    verdicts
}

/// Runs one case once. A notice, such as that of a failed self-test, counts as a fault.
fn compare(
    device: &mut Device,
    expected: &[Vec<f32>],
    run: Run,
    seed: u32,
    dtype: DType,
    tolerance: f32,
) -> Verdict<()> {
    let found = outputs(device, run, seed, dtype)?;
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        if let Some(at) = first_difference(found, expected, tolerance) {
            return Err(format!("output {index} has {} at {at}; expected {}", found[at], expected[at]));
        }
    }
    match device.take_notices().pop() {
        Some(notice) => Err(notice),
        None => Ok(()),
    }
}

/// Returns the first case in which two devices differ by as much as a bit.
pub fn first_disagreement(one: &mut Device, other: &mut Device) -> Verdict<Option<String>> {
    for (name, seeds, run) in all_cases() {
        // The precisions take turns, and a case with a single seed still meets both.
        for (seed, (dtype, _)) in (0..seeds).cycle().zip(PRECISIONS.into_iter().cycle()).take(2.max(seeds as usize)) {
            if outputs(one, run, seed, dtype)? != outputs(other, run, seed, dtype)? {
                return Ok(Some(format!("{name}, {dtype:?}, seed {seed}")));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Costs, Dropout, DryRun};

    #[test]
    fn dropout_drops_its_share_and_modules_differ() {
        let seeds = DryRun::device(Costs::CPU).push([1, 1], DType::U32).unwrap();
        let dropped = |salt, n: u32| {
            Dropout { rate: 0.25, seeds, salt }.multiplier(Dropout::seed(&[7, u64::from(n / 500)]), n % 500) == 0.0
        };
        let share = |test: &dyn Fn(u32) -> bool| (0..100_000).filter(|n| test(*n)).count() as f64 / 1e5;
        assert!((share(&|n| dropped(0, n)) - 0.25).abs() < 0.005);
        assert!((share(&|n| dropped(0, n) && dropped(1, n)) - 0.0625).abs() < 0.005);
        assert!((share(&|n| dropped(0, n) && dropped(0, n + 500)) - 0.0625).abs() < 0.005);
    }
}
