#!/usr/bin/env python3
"""Write tiny LFM2 models, with the same contents as the references of make_reference.py."""


from make_reference import Family, Json, Shape, argument_parser, chosen_models, write_family, writing_model

# These are the modules that LLaMA-Factory's `all` finds. `out_proj` names both attention's and the convolution's.
LINEARS = ["q_proj", "k_proj", "v_proj", "out_proj", "in_proj", "w1", "w2", "w3"]
SHAPE = Shape(hidden=72, heads=6, kv_heads=2, layers=2, vocab=331, lengths=(3, 13, 41, 101))


def configs(s: Shape) -> dict[str, Json]:
    """`lfm2` is spelled as LFM2.5 is published, and `lfm2_biases` as the first LFM2 models are."""
    common = dict(
        architectures=["Lfm2ForCausalLM"], model_type="lfm2", vocab_size=s.vocab, hidden_size=s.hidden,
        num_hidden_layers=s.layers, num_attention_heads=s.heads, num_key_value_heads=s.kv_heads,
        max_position_embeddings=256, norm_eps=1e-2, pad_token_id=0, bos_token_id=None, eos_token_id=2,
        block_use_swiglu=True, use_pos_enc=True, torch_dtype="float32",
        # Published configs repeat some settings under these names, which transformers does not read.
        block_dim=s.hidden, block_norm_eps=1e-2, conv_dim=s.hidden, num_heads=s.heads,
    )  # fmt: skip
    # The MLP's width is 91: two thirds of 100, times 1.3, and rounded up to a multiple of 7.
    lfm2 = common | dict(
        layer_types=["conv", "full_attention"], conv_L_cache=3, conv_bias=False, block_ff_dim=100,
        intermediate_size=100, block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.3, block_multiple_of=7,
        rope_parameters=dict(rope_type="default", rope_theta=500.0), tie_embedding=True, tie_word_embeddings=True,
    )  # fmt: skip
    # With attention first, its gradients must pass through the convolution's layer.
    lfm2_biases = common | dict(
        full_attn_idxs=[0], conv_L_cache=4, conv_bias=True, block_ff_dim=83, block_auto_adjust_ff_dim=False,
        rope_theta=300.0, tie_word_embeddings=False,
    )  # fmt: skip
    return {"lfm2": lfm2, "lfm2_biases": lfm2_biases}


def main() -> None:
    names = list(configs(SHAPE))
    args = argument_parser(__doc__, names).parse_args()
    for name, rng in chosen_models(args):
        with writing_model(args.out_dir / name, rng):
            write_family(name, Family(configs(SHAPE)[name], LINEARS), SHAPE)


if __name__ == "__main__":
    main()
