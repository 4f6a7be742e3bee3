// Makes an experiment print and end like a native program. Link it first, or libc's `abort` is linked too.

#include <stdio.h>
#include <stdlib.h>

enum { ABORTED = 134 }; // What a shell reports for SIGABRT.

/// wasi-libc's own is a trap, which would bury the message of a failed `assert` under a backtrace.
_Noreturn void abort(void) {
    fflush(stdout);
    fputs("error: the experiment called abort()\n", stderr);
    _Exit(ABORTED);
}

/// Lines reach a pipe or a log as they are printed, and survive a timeout.
__attribute__((constructor)) static void buffer_by_line(void) { setvbuf(stdout, NULL, _IOLBF, 0); }
