//! Tells cargo when to embed the starters of `fthost new` again.

fn main() {
    // Without this, cargo would not notice a file that is added to an SDK.
    println!("cargo::rerun-if-changed=starters");
}
