// The one place where errors are made and handed over.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/// `FTHOST_OR_EXIT` is the address of `marker`.
static struct {
    fthost_error *marker;
    const char *file;
    int line;
} caller;

fthost_error **fthost_or_exit_at(const char *file, int line) {
    caller.file = file;
    caller.line = line;
    return &caller.marker;
}

/// Fills in what the details say, and stores the error or ends the experiment with it.
static bool report(fthost_error found, fthost_error **error) {
    if (!error || error == &caller.marker) {
        if (error) fprintf(stderr, "%s:%d: ", caller.file, caller.line);
        fprintf(stderr, "error: %s\n", found.message);
        exit(1);
    }
    const char *reason = fth_string(fthost_get(found.details, "reason"));
    double index = fthost_number(fthost_get(found.details, "index"));
    found.reason = reason ? reason : "";
    found.index = isnan(index) ? -1 : (int)index;
    found.advice = found.advice ? found.advice : "";
    *error = OWN(found);
    return false;
}

static const char *into_part(fth_writer text) {
    const char *part = memcpy(fth_part(text.size, 1), text.chars, text.size);
    free(text.chars);
    return part;
}

bool fth_invalid(fthost_error **error, const char *reason, int index, const char *format, ...) {
    fth_writer message = {0}, details = {0};
    va_list arguments;
    va_start(arguments, format);
    fth_write_list(&message, format, arguments);
    va_end(arguments);
    fth_write(&details, "{\"reason\":\"%s\"", reason);
    if (index >= 0) fth_write_number(fth_key(&details, "index"), index);
    fth_write(&details, "}");
    return report((fthost_error){FTHOST_INVALID, into_part(message), .details = {into_part(details)}}, error);
}

bool fth_succeeded(const abi_result *result, fthost_error **error) {
    if (!result->failed) return true;
    const abi_error *from = &result->error;
    fthost_error found = {.kind = (fthost_error_kind)from->kind};
    if (found.kind == FTHOST_OVER_BUDGET) {
        found.needed_bytes = from->shortfall.needed_bytes;
        found.available_bytes = from->shortfall.available_bytes;
        found.advice = from->shortfall.advice.chars;
        found.details.json = from->shortfall.details.chars;
        fth_writer message = {0};
        fth_write(&message, "the leanest plan needs %.0f MiB, and %.0f MiB is available. %s",
                  ceil(found.needed_bytes / 0x1p20), floor(found.available_bytes / 0x1p20), found.advice);
        found.message = into_part(message);
    } else {
        found.message = from->problem.message.chars;
        found.details.json = from->problem.details.chars;
    }
    return report(found, error);
}

/// The length of the character at the start, or zero if it is not valid UTF-8.
static size_t character_size(const unsigned char *bytes, size_t left) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (bytes[0] < 0x80) return 1;
    size_t size = bytes[0] < 0xC0 ? 0 : bytes[0] < 0xE0 ? 2 : bytes[0] < 0xF0 ? 3 : bytes[0] < 0xF8 ? 4 : 0;
    if (!size || size > left) return 0;
    uint32_t point = bytes[0] & 0x7Fu >> size;
    for (size_t at = 1; at < size; at++) {
        if (bytes[at] >> 6 != 2) return 0;
        point = point << 6 | (bytes[at] & 0x3F);
    }
    bool is_surrogate = point >= 0xD800 && point <= 0xDFFF;
    return point >= least[size] && point <= 0x10FFFF && !is_surrogate ? size : 0;
}

bool fth_check_text(const char *name, const char *chars, size_t size, fthost_error **error) {
    if (!chars) return fth_invalid(error, "bad-argument", -1, "%s is NULL", name);
    const unsigned char *bytes = (const unsigned char *)chars;
    for (size_t at = 0, step; at < size; at += step) {
        step = character_size(bytes + at, size - at);
        if (!step)
            return fth_invalid(error, "bad-argument", -1, "%s: found byte 0x%02X; expected UTF-8", name, bytes[at]);
    }
    return true;
}
