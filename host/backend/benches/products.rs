//! Prints the CPU's best rate of matrix products in each type, in GFLOP/s, as JSON.

use std::time::{Duration, Instant};

use fthost_backend::{Backend, Cpu, DType, Kernels, Layout, Result};

/// Rows, inner size and columns.
const SHAPES: [[usize; 3]; 3] = [[512, 576, 1536], [1024, 1536, 576], [2048, 2048, 2048]];
const SPELL: Duration = Duration::from_millis(200);

/// The best of three spells.
fn rate([rows, inner, cols]: [usize; 3], dtype: DType) -> Result<f64> {
    let layout = Layout { frozen: 0, stack: 80 << 20, offload: 0 };
    let mut device = Cpu::device(layout, rayon::current_num_threads(), Kernels::fastest())?;
    let mut filled = |shape: [usize; 2]| {
        let buf = device.push(shape, dtype)?;
        device.scope(|device| {
            let values: Vec<_> = (0..buf.elements()).map(|at| (at as f32).sin()).collect();
            let exact = device.push(shape, DType::F32)?;
            device.write(exact, &values)?;
            device.copy(buf, exact).map(|()| buf)
        })
    };
    let x = filled([rows, inner])?;
    let weight = filled([cols, inner])?;
    let out = filled([rows, cols])?;
    (0..3).try_fold(0.0, |best: f64, _| {
        let started = Instant::now();
        let mut count = 0;
        while started.elapsed() < SPELL {
            device.matmul(out, 1.0, &[(x.n(), weight.t())], &[])?;
            count += 1;
        }
        Ok(best.max(2e-9 * (rows * inner * cols * count) as f64 / started.elapsed().as_secs_f64()))
    })
}

fn main() -> Result {
    let best = |dtype| SHAPES.into_iter().try_fold(0.0, |best: f64, shape| Ok(best.max(rate(shape, dtype)?)));
    let [wide, narrow]: [Result<f64>; 2] = [DType::F32, DType::Bf16].map(best);
    println!(r#"{{"fthost f32": {}, "fthost bf16": {}}}"#, wide?, narrow?);
    Ok(())
}
