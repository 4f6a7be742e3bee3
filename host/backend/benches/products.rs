//! Prints the CPU's best matmul rate in each type, in GFLOP/s, as JSON.

use std::time::{Duration, Instant};

use fthost_backend::{Backend, Cpu, DType, Kernels, Layout, Result};

/// The rows, the inner size and the columns of each matmul.
const SHAPES: [[usize; 3]; 3] = [[512, 576, 1536], [1024, 1536, 576], [2048, 2048, 2048]];
const MEASURING_TIME: Duration = Duration::from_millis(200);

/// Returns the best rate of three measurements.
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
    let mut best: f64 = 0.0;
    for _ in 0..3 {
        let started = Instant::now();
        let mut count = 0;
        while started.elapsed() < MEASURING_TIME {
            device.matmul(out, 1.0, &[(x.n(), weight.t())], &[])?;
            count += 1;
        }
        best = best.max(2e-9 * (rows * inner * cols * count) as f64 / started.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn best_rate(dtype: DType) -> Result<f64> {
    let mut best: f64 = 0.0;
    for shape in SHAPES {
        best = best.max(rate(shape, dtype)?);
    }
    Ok(best)
}

fn main() -> Result {
    println!(r#"{{"fthost f32": {}, "fthost bf16": {}}}"#, best_rate(DType::F32)?, best_rate(DType::Bf16)?);
    Ok(())
}
