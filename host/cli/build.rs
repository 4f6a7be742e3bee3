fn main() {
    // So that a file that is added to an SDK is embedded too.
    println!("cargo::rerun-if-changed=starters");
}
