fn main() {
    // So that a file that is added to the page is embedded too.
    println!("cargo::rerun-if-changed=page");
}
