// Makes an experiment print and end like a native program. Link it first, or libc's `abort` is linked too.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { ABORTED = 134 }; // What a shell reports for SIGABRT.

#define IMPORT(name) __attribute__((import_module("wasi:cli/exit@0.2.12"), import_name(name)))
IMPORT("exit-with-code") _Noreturn void abi_exit_with_code(int32_t code);

/// wasi-libc ends every program through this import, and WASI's adapter for it turns each code but 0 into 1.
_Noreturn void __imported_wasi_snapshot_preview1_proc_exit(int32_t code) { abi_exit_with_code(code & 0xFF); }

/// wasi-libc's own is a trap, which would bury the message of a failed `assert` under a backtrace.
_Noreturn void abort(void) {
    fflush(stdout);
    fputs("error: the experiment called abort()\n", stderr);
    abi_exit_with_code(ABORTED);
}

/// Lines reach a pipe or a log as they are printed, and survive a timeout.
__attribute__((constructor)) static void buffer_by_line(void) { setvbuf(stdout, NULL, _IOLBF, 0); }
