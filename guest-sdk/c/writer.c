// Builds texts, most of them JSON.

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "internal.h"

/// Adds `size` bytes and a zero after them, and returns where they begin.
static char *extend(fth_writer *out, size_t size) {
    out->size += size;
    if (out->size >= out->capacity) {
        out->chars = fth_resize(out->chars, out->size + 1, 2);
        out->capacity = 2 * (out->size + 1);
    }
    out->chars[out->size] = 0;
    return out->chars + out->size - size;
}

void fth_write_bytes(fth_writer *out, const char *bytes, size_t size) {
    char *place = extend(out, size);
    if (size) memcpy(place, bytes, size);
}

void fth_write_list(fth_writer *out, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
    vsnprintf(extend(out, size), size + 1, format, again);
    va_end(again);
}

void fth_write(fth_writer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fth_write_list(out, format, arguments);
    va_end(arguments);
}

void fth_write_item(fth_writer *out, const char *json) {
    bool follows_another = out->size && !strchr("[{: \n", out->chars[out->size - 1]);
    fth_write(out, "%s%s", follows_another ? "," : "", json);
}

void fth_write_string(fth_writer *out, const char *text) {
    fth_write_item(out, text ? "\"" : "null");
    if (!text) return;
    for (; *text; text++) {
        if (*text == '"' || *text == '\\') {
            fth_write(out, "\\%c", *text);
        } else if (*text == 0x7F || (unsigned char)*text < ' ') {
            fth_write(out, "\\u%04x", (unsigned)*text);
        } else {
            fth_write_bytes(out, text, 1);
        }
    }
    fth_write(out, "\"");
}

void fth_write_number(fth_writer *out, double number) {
    // JSON has no NaN, and null would mean the default. As a text, the host refuses it by its key.
    char json[32];
    snprintf(json, sizeof json, isfinite(number) ? "%.17g" : "\"%g\"", number);
    fth_write_item(out, json);
}

fth_writer *fth_key(fth_writer *out, const char *key) {
    fth_write_string(out, key);
    fth_write(out, ": ");
    return out;
}
