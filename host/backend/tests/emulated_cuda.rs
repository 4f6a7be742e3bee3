//! Tests of what the CUDA backend asks of the driver. Each runs itself again under the emulated one.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use fthost_backend::conformance::{LAYOUT, check_matching};
use fthost_backend::{
    Compiler, Cuda, DType, Device, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Quantization, Result, Routing,
};

/// Returns true under the emulated driver. Elsewhere, it runs the calling test again in a process that has that driver
/// in this mode, and returns false once the test has passed there.
fn is_emulated(mode: &str) -> bool {
    if env::var_os("EMULATED_CUDA_TRACE").is_some() {
        return true;
    }
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/with-emulated-cuda"))
        .arg(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env("EMULATED_CUDA_MODE", mode)
        .env("EMULATED_CUDA_TRACE", folder.path().join("trace"))
        .env("EMULATED_CUDA_STATE", folder.path().join("state"))
        .output()
        .unwrap();
    let shown = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && shown.contains("1 passed"), "{shown}");
    false
}

/// Runs `work`, and returns the name of each kernel that it launched, and the kind of each other call in the trace.
fn calls(device: &mut Device, work: impl FnOnce(&mut Device) -> Result) -> Vec<String> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let trace = || read(env::var("EMULATED_CUDA_TRACE").unwrap());
    let waits = || read(env::var("EMULATED_CUDA_STATE").unwrap() + "/events").matches(" wait").count();
    let earlier_trace = trace().len();
    let earlier_waits = waits();
    device.scope(work).unwrap();
    let name = |line: &str| {
        let (_, rest) = line.split_once(r#""name": ""#).or(line.split_once(r#""call": ""#)).unwrap();
        rest.split('"').next().unwrap().to_owned()
    };
    let mut names: Vec<_> = trace()[earlier_trace..].lines().map(name).collect();
    names.resize(names.len() + waits() - earlier_waits, "wait".to_owned());
    names
}

/// Runs every operation that a layer of experts needs, forward and backward, around one square projection.
fn layer_of_experts(device: &mut Device, tokens: usize, experts: usize, stored: DType) -> Result {
    const WIDTH: usize = 64;
    const TOP_K: usize = 2;
    let rows = tokens * TOP_K;
    let x = device.push([tokens, WIDTH], DType::Bf16)?;
    let sorted_x = device.push([rows, WIDTH], DType::Bf16)?;
    let sorted_y = device.push_like(sorted_x)?;
    let stack = device.push([experts * WIDTH, WIDTH], stored)?;
    let stack_grad = device.push(stack.shape(), DType::F32)?;
    let logits = device.push([tokens, experts], DType::F32)?;
    let d_logits = device.push_like(logits)?;
    let weights = device.push([tokens, TOP_K], DType::F32)?;
    let d_weights = device.push_like(weights)?;
    let ids = device.push([tokens, TOP_K], DType::U32)?;
    let offsets = device.push([experts + 1, 1], DType::U32)?;
    let order = ExpertOrder { offsets, tokens: device.push([rows, 1], DType::U32)?, rows: device.push_like(ids)? };
    let routing = Routing { logits, renormalize: true, expert_scales: None, ids };
    let forward = GroupedMatmul { offsets, x: sorted_x, weights: stack.t(), scale: 1.0, bias: None, accumulate: false };
    let gradient = GroupedWeightGrad { offsets, dy: sorted_y, x: sorted_x, scale: 1.0, accumulate: true };

    device.route(&routing, weights)?;
    device.sort_by_expert(ids, order)?;
    device.gather(sorted_x, x, order.tokens)?;
    device.grouped_matmul(&forward, sorted_y)?;
    device.combine(x, sorted_y, order.rows, Some(weights), false)?;
    device.weigh_backward(sorted_y, sorted_x, order.rows, weights, d_weights)?;
    device.grouped_weight_grad(&gradient, stack_grad)?;
    device.grouped_matmul(&GroupedMatmul { x: sorted_y, weights: stack.n(), ..forward }, sorted_x)?;
    device.route_backward(&routing, d_weights, d_logits)
}

#[test]
fn experts_take_one_launch_for_each_operation_and_never_wait_on_emulated_cuda() {
    if !is_emulated("count") {
        return;
    }
    let device: &mut Device = &mut Cuda::device(LAYOUT, &Compiler::default(), false).unwrap();
    for stored in [DType::Bf16, DType::Quantized(Quantization::Nf4Double)] {
        // Only the first use of a type runs the self-test.
        let first_use = calls(device, |device| layer_of_experts(device, 1, 2, stored));
        assert!(first_use.contains(&"wait".to_owned()), "{first_use:?}");

        for (tokens, tiles) in [(1, "deep"), (4100, "large")] {
            let expected = [
                "route",
                "sort_by_expert",
                "gather",
                &format!("grouped_matmul_mma_{tiles}_t"),
                "combine",
                "weigh_backward",
                "grouped_weight_grad_mma",
                &format!("grouped_matmul_mma_{tiles}_n"),
                "route_backward",
            ];
            for experts in [2, 32, 256] {
                assert_eq!(calls(device, |device| layer_of_experts(device, tokens, experts, stored)), expected);
            }
        }
    }
}

#[test]
fn experts_conform_on_emulated_cuda() {
    if !is_emulated("source") {
        return;
    }
    let verdicts = check_matching(&mut Cuda::device(LAYOUT, &Compiler::default(), false).unwrap(), "experts");
    assert!(!verdicts.is_empty() && verdicts.iter().all(|(_, verdict)| verdict.is_ok()), "{verdicts:#?}");
}
