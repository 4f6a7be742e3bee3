//! Wrong configs and damaged files are refused with their cause, and harm no earlier result.

use std::fs;

use serde_json::json;

use crate::workdir::Workdir;

#[test]
fn wrong_configs_name_the_place_and_the_cause() {
    let work = Workdir::new();
    work.write("broken.yaml", "model_name_or_path: model\nlora_rank: [8\n");
    work.write("rows.jsonl", "{\"instruction\": \"a\", \"output\": \"b\"}\n{\"instruction\": \"a\", \"output\": {}}\n");
    for (arguments, parts) in [
        ("learning_rat=1", &["learning_rat", "did you mean \"learning_rate\""][..]),
        ("pissa_init=true", &["pissa_init", "not supported"]),
        ("do_train=false", &["do_train"]),
        ("model_name_or_path=absent", &["model_name_or_path: absent: no such file"]),
        ("model_name_or_path=data", &["data/config.json: no such file"]),
        ("adapter_name_or_path=null lora_target=q_proj,v_prj", &["v_prj", "v_proj"]),
        ("dataset=rows.jsonl", &["rows.jsonl, row 2: \"output\" is an object; expected text"]),
        ("output_dir=train.yaml", &["output_dir: train.yaml"]),
        ("val_size=6", &["val_size holds out 6 rows of 6"]),
        ("stage=pt", &["do not fill one block"]),
        ("resume_from_checkpoint=absent", &["resume_from_checkpoint: absent: no such file"]),
        ("stray", &["stray", "key=value"]),
        ("--memory lots", &["--memory", "512MiB"]),
    ] {
        work.train(arguments).fails(2, "invalid", parts);
    }
    work.ask("train broken.yaml").fails(2, "invalid", &["broken.yaml", "line"]);
    work.ask("train absent.yaml").fails(2, "invalid", &["absent.yaml: no such file"]);
    assert!(!work.path("output").exists());
}

#[test]
fn a_damaged_model_or_adapter_is_named() {
    const SHARD: &str = "model/model-00002-of-00002.safetensors";
    let check = |damage: &dyn Fn(&Workdir), parts: &[&str]| {
        let work = Workdir::of("llama3");
        damage(&work);
        work.train("").fails(2, "invalid", parts);
    };
    check(&|work| work.write(SHARD, &work.read(SHARD)[..5000]), &[SHARD, "cut short"]);
    check(&|work| work.write(SHARD, "version https://git-lfs.github.com/spec/v1\n"), &[SHARD, "Git LFS"]);
    check(&|work| work.write(SHARD, [0xff; 64]), &[SHARD, "not a safetensors file"]);
    check(&|work| fs::remove_file(work.path(SHARD)).unwrap(), &[SHARD, "no such file"]);
    check(&|work| work.write("model/config.json", "{"), &["model/config.json", "line 1"]);
    check(&|work| work.write("model/tokenizer.json", "{}"), &["model/tokenizer.json"]);
    check(
        &|work| work.edit_json("model/config.json", json!({ "intermediate_size": 100 })),
        &["gate_proj", "[112, 64]", "[100, 64]"],
    );
    check(
        &|work| work.edit_json("model/config.json", json!({ "num_hidden_layers": 3 })),
        &["model.layers.2.", "missing"],
    );
    check(
        &|work| work.edit_json("adapter/adapter_config.json", json!({ "r": 5 })),
        &["adapter_model.safetensors", "lora_A"],
    );
    check(
        &|work| work.edit_json("adapter/adapter_config.json", json!({ "lora_bias": true })),
        &["adapter_config.json", "lora_bias"],
    );
    check(
        &|work| work.edit_json("adapter/adapter_config.json", json!({ "target_modules": ".*q_proj" })),
        &["down_proj.lora_A"],
    );
}

#[test]
fn no_failure_harms_an_earlier_result() {
    let work = Workdir::new();
    work.train("save_strategy=no").ok();
    let earlier = work.listing("output");

    work.train("").fails(2, "invalid", &["output/adapter_model.safetensors", "overwrite_output_dir"]);
    let diverged =
        work.train("overwrite_output_dir=true learning_rate=1e30").fails(1, "failed", &["step 3", "learning_rate"]);
    assert_eq!(diverged["reason"], "diverged");
    let overflowed = work.train("overwrite_output_dir=true learning_rate=1e30 warmup_steps=0 max_steps=1");
    overflowed.fails(1, "failed", &["step 1", "overflowed"]);
    work.train("overwrite_output_dir=true max_steps=1000000000 learning_rate=0 save_strategy=no --timeout 0.5").fails(
        1,
        "cancelled",
        &["--timeout"],
    );

    let full = work.train_with_file_size_limit(10 << 10, "overwrite_output_dir=true save_strategy=no");
    let full = full.fails(1, "failed", &["output/adapter_model.safetensors", "no room"]);
    assert_eq!(full["reason"], "disk-full");

    assert!(work.listing("output") == earlier);
}

#[test]
fn a_file_that_is_not_a_guest_is_refused() {
    let work = Workdir::new();
    for (contents, cause) in [
        (&b""[..], "not a Wasm file"),
        (b"model_name_or_path: model", "not a Wasm file"),
        (b"\0asm\x01\0\0\0", "wasi:cli/run"),
        (b"\0asm\x0d\0\x01\0\xff\xff", "not valid Wasm"),
        (b"\0asm\x0d\0\x01\0", "wasi:cli/run"),
    ] {
        work.write("guest.wasm", contents);
        work.ask("run guest.wasm").fails(2, "invalid", &["guest.wasm", cause]);
    }
    work.ask("run absent.wasm").fails(2, "invalid", &["absent.wasm: no such file"]);
}

#[test]
fn quoted_text_cannot_drive_the_terminal() {
    let answer = Workdir::new().train("model_name_or_path=\x1b[2Jgone");
    assert!(answer.stderr.contains("[2Jgone") && !answer.stderr.contains('\x1b'), "{answer:?}");
}
