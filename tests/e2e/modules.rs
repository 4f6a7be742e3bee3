//! Core Wasm modules as guests, with their imports written by hand.

use serde_json::json;

use crate::workdir::{Workdir, config};

/// A module whose memory holds `text` from address 1024 on.
fn write_module(work: &Workdir, sections: &str, text: &str, start: &str) {
    let module = format!(
        r#"(module
            (import "fthost:train/runs@0.1.0" "run-exp" (func $run_exp (param i32 i32 i32)))
            (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
            (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
            {sections}
            (memory (export "memory") 2)
            (data (i32.const 1024) {text:?})
            (global $next (mut i32) (i32.const 8192))
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32)
                (global.get $next)
                (global.set $next (i32.add (global.get $next) (i32.const 8192))))
            (func $print
                (i64.store (i32.const 0) (i64.const {}))
                (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))
            (func (export "_start") {start}))"#,
        1024 + ((text.len() as u64) << 32)
    );
    work.write("guest.wasm", wat::parse_str(module).unwrap());
}

#[test]
fn a_core_module_trains_and_gives_its_own_exit_code() {
    let work = Workdir::new();
    let text = config(json!({ "max_steps": 5 })).to_string();
    let exit_with_steps = "(call $exit (i32.load (i32.const 72)))";
    write_module(
        &work,
        "",
        &text,
        &format!("(call $run_exp (i32.const 1024) (i32.const {}) (i32.const 64)) {exit_with_steps}", text.len()),
    );
    assert!(work.ask("run guest.wasm").code == 5 && work.path("saves/out/adapter_model.safetensors").exists());

    write_module(&work, r#"(import "env" "mystery" (func))"#, "", "");
    work.ask("run guest.wasm").fails(2, "invalid", &["guest.wasm", "mystery"]);
    write_module(&work, "", "", "unreachable");
    work.ask("run guest.wasm").fails(1, "failed", &["unreachable"]);
}

#[test]
fn a_heap_that_grows_as_gos_does_leaves_wasi_whole() {
    let work = Workdir::new();
    let fill =
        "(drop (memory.grow (i32.const 64))) (memory.fill (i32.const 65536) (i32.const 255) (i32.const 4194304))";
    write_module(&work, r#"(@custom "go:buildid" "")"#, "1", &format!("(call $print) {fill} (call $print)"));
    assert_eq!(work.ask("run guest.wasm").ok(), 11);
}
