//! Rebuilds the crate when the web page's folder changes.

fn main() {
    // Cargo tracks the files that are embedded already, but would miss a file that is added to the page.
    println!("cargo::rerun-if-changed=page");
}
