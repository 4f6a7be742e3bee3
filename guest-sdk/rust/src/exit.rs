//! Exiting with any code, which the standard library cannot do on WASI 0.2.

use std::io::{self, Write};

mod wasi_exit {
    wit_bindgen::generate!({
        inline: "package wasi:cli@0.2.12;
            interface exit { exit: func(status: result); exit-with-code: func(status-code: u8); }
            world exits { import exit; }",
        path: [],
    });
}

/// Ends the experiment with this exit code. On WASI 0.2, [`std::process::exit`] gives only 0 or 1.
pub fn exit(code: u8) -> ! {
    // A failed flush is ignored, because the exit code matters more than output that nothing reads.
    let _ = io::stdout().flush();
    wasi_exit::wasi::cli::exit::exit_with_code(code);
    unreachable!("the host returned from exit")
}
