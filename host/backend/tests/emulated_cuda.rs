//! Tests of what the CUDA backend asks of the driver. Each runs itself again under the emulated one.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use fthost_backend::conformance::{LAYOUT, check_matching};
use fthost_backend::{
    Attention, CachedAttention, Compiler, Cuda, DType, DeltaRule, DeltaScan, DeltaShape, Device, ExpertOrder,
    GroupedMatmul, GroupedWeightGrad, Layout, MAX_HEAD_DIM, Qkv, Quantization, Result, Routing,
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
        // No GPU that fthost supports gives a block less shared memory than sm_86.
        .env("EMULATED_CUDA_DEVICES", "8.6:131072")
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

/// The sizes of a layer of experts.
#[derive(Clone, Copy)]
struct LayerShape {
    tokens: usize,
    experts: usize,
    top_k: usize,
    width: usize,
}

const SMALL_LAYER: LayerShape = LayerShape { tokens: 1, experts: 2, top_k: 2, width: 64 };

/// Runs every operation that a layer of experts needs, forward and backward, around one square projection.
fn layer_of_experts(device: &mut Device, shape: LayerShape, stored: DType) -> Result {
    let LayerShape { tokens, experts, top_k, width } = shape;
    let rows = tokens * top_k;
    let x = device.push([tokens, width], DType::Bf16)?;
    let sorted_x = device.push([rows, width], DType::Bf16)?;
    let sorted_y = device.push_like(sorted_x)?;
    let stack = device.push([experts * width, width], stored)?;
    let stack_grad = device.push(stack.shape(), DType::F32)?;
    let logits = device.push([tokens, experts], DType::F32)?;
    let d_logits = device.push_like(logits)?;
    let weights = device.push([tokens, top_k], DType::F32)?;
    let d_weights = device.push_like(weights)?;
    let ids = device.push([tokens, top_k], DType::U32)?;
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
        let first_use = calls(device, |device| layer_of_experts(device, SMALL_LAYER, stored));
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
                let shape = LayerShape { tokens, experts, ..SMALL_LAYER };
                assert_eq!(calls(device, |device| layer_of_experts(device, shape, stored)), expected);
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

#[test]
fn experts_fall_back_to_the_plain_kernels_if_the_tensor_cores_are_wrong_on_emulated_cuda() {
    if !is_emulated("source") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let sound = include_str!("../kernels/expert_product_mma.cu");
    let faulty = sound.replace("b[across].w[half], b[across].w[half + 2]", "b[across].w[half + 2], b[across].w[half]");
    fs::write(folder.path().join("expert_product_mma.cu"), faulty).unwrap();
    let compiler = Compiler { kernel_folder: Some(folder.path().to_owned()), cache: None };
    let device: &mut Device = &mut Cuda::device(LAYOUT, &compiler, false).unwrap();

    device.scope(|device| layer_of_experts(device, SMALL_LAYER, DType::Bf16)).unwrap();
    let notices = [
        "the experts' product on the tensor cores failed its check on this GPU; the slower plain one ran",
        "the experts' weight gradient on the tensor cores failed its check on this GPU; the slower plain one ran",
    ];
    assert_eq!(device.take_notices(), notices);
    let mut products = calls(device, |device| layer_of_experts(device, SMALL_LAYER, DType::Bf16));
    products.retain(|name| name.starts_with("grouped_"));
    assert_eq!(products, ["grouped_matmul_plain_t", "grouped_weight_grad_plain", "grouped_matmul_plain_n"]);
}

/// Runs the gated delta rule on one row, forward and backward, with the heads of the largest Qwen3.5.
fn delta_rule(device: &mut Device, tokens: usize) -> Result {
    let shape = DeltaShape { key_heads: 16, value_heads: 64, key_dim: 128, value_dim: 128 };
    let qkv = device.push([tokens, shape.channels()], DType::Bf16)?;
    let d_qkv = device.push_like(qkv)?;
    let gates = device.push([tokens, 2 * shape.value_heads], DType::Bf16)?;
    let d_gates = device.push_like(gates)?;
    let out = device.push([tokens, shape.value_width()], DType::Bf16)?;
    let per_head = device.push([1, shape.value_heads], DType::F32)?;
    let op = DeltaScan {
        rule: DeltaRule { shape, qkv, gates, dt_bias: per_head, a_log: per_head },
        positions: device.push([tokens, 1], DType::U32)?,
        checkpoints: device.push(shape.checkpoints(tokens), DType::F32)?,
        scratch: device.push(shape.scratch(tokens), DType::F32)?,
    };
    device.delta_scan(&op, out)?;
    device.delta_scan_backward(&op, out, d_qkv, d_gates)
}

/// Runs attention with sinks on one row, forward and backward. `sizes` are the query heads, the KV heads and the size
/// of a head.
fn attention(device: &mut Device, tokens: usize, sizes: [usize; 3], dtype: DType) -> Result {
    let [query_heads, kv_heads, head_dim] = sizes;
    let mut push_heads = |heads: usize| device.push([tokens, heads * head_dim], dtype);
    let heads = Qkv { q: push_heads(query_heads)?, k: push_heads(kv_heads)?, v: push_heads(kv_heads)? };
    let grads = Qkv { q: push_heads(query_heads)?, k: push_heads(kv_heads)?, v: push_heads(kv_heads)? };
    let op = Attention {
        heads,
        out: push_heads(query_heads)?,
        lse: device.push([tokens, query_heads], DType::F32)?,
        head_dim,
        scale: 1.0,
        sinks: Some(device.push([1, query_heads], DType::F32)?),
        window: None,
        row_lens: &[tokens],
        positions: device.push([tokens, 1], DType::U32)?,
    };
    let scratch = device.push_like(op.lse)?;
    device.attention(&op)?;
    device.attention_backward(&op, op.out, grads, scratch)
}

/// Attends from 256 sequences that share one long prompt, with the widest heads.
fn cached_attention(device: &mut Device, tokens: usize) -> Result {
    const SEQUENCES: usize = 256;
    let q = device.push([SEQUENCES, 32 * MAX_HEAD_DIM], DType::Bf16)?;
    let out = device.push_like(q)?;
    let keys = device.push([tokens, 4 * MAX_HEAD_DIM], DType::Bf16)?;
    let op = CachedAttention {
        q,
        newest: None,
        keys,
        values: device.push_like(keys)?,
        spans: device.push([SEQUENCES, 4], DType::U32)?,
        longest: tokens,
        head_dim: MAX_HEAD_DIM,
        scale: 1.0,
        sinks: None,
        window: None,
    };
    device.attend_cached(&op, out)
}

/// The driver refuses a launch past its limits, cuBLAS refuses a wrong stride, and the scratch refuses to overflow.
#[test]
fn real_sizes_keep_to_the_limits_of_launches_and_of_the_scratch_on_emulated_cuda() {
    const TOKENS: usize = 131_072;
    if !is_emulated("count") {
        return;
    }
    let layout = Layout { frozen: 0, stack: 100 << 30, offload: 0 };
    let device: &mut Device = &mut Cuda::device(layout, &Compiler::default(), false).unwrap();
    for stored in [DType::Bf16].into_iter().chain(Quantization::LAYOUTS.map(DType::Quantized)) {
        // The stack has more than 2³² values.
        for tokens in [256, TOKENS] {
            let shape = LayerShape { tokens, experts: 512, top_k: 10, width: 4096 };
            device.scope(|device| layer_of_experts(device, shape, stored)).unwrap();
        }
    }
    device.scope(|device| delta_rule(device, TOKENS)).unwrap();
    device.scope(|device| cached_attention(device, TOKENS)).unwrap();
    device.scope(|device| attention(device, TOKENS, [64, 8, 64], DType::Bf16)).unwrap();
    // Tiled attention takes many launches, and these rows are long enough to fill its scratch.
    for sizes in [[2, 1, MAX_HEAD_DIM], [2, 2, 256]] {
        device.scope(|device| attention(device, 8192, sizes, DType::F32)).unwrap();
    }
}
