//! Checkpoints that are stored quantized. `parity.rs` holds their numbers to transformers, like any other model's.

use fthost_backend::{DType, Quantization};

use crate::case::Case;

#[test]
fn a_quantized_checkpoint_is_planned_packed_whatever_quantization_is_asked_for() {
    // Each limit is the size of the layers' matrices, the embeddings and the head in bf16, had nothing been packed.
    let qwen3_bf16_bytes =
        |hidden: usize, head_dim: usize, ffn: usize| 2 * hidden * (2 * (12 * head_dim + 3 * ffn) + 662);
    for (family, unpacked) in
        [("qwen3_bnb", qwen3_bf16_bytes(128, 38, 128)), ("qwen3_fp8", qwen3_bf16_bytes(136, 40, 139))]
    {
        let frozen_bytes = |quantization| {
            let mut case = Case::new(family, DType::Bf16);
            case.storage.quantization = quantization;
            case.plans()[0].layout.frozen
        };
        let packed = frozen_bytes(None);
        assert!(packed < unpacked * 4 / 5, "{family} takes {packed} bytes of {unpacked}");
        assert_eq!([Some(Quantization::Int8), Some(Quantization::Nf4)].map(frozen_bytes), [packed; 2], "{family}");
    }
}
