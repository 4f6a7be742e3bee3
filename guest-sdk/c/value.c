// Reads JSON in place. It does not validate it, but never reads past the zero byte at its end.

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static const fthost_value MISSING = {NULL};

static const char *skip_space(const char *at) { return at + strspn(at, " \t\r\n"); }

static const char *start(fthost_value value) { return value.json ? skip_space(value.json) : ""; }

static const char *skip_string(const char *at) {
    for (at++; *at && *at != '"'; at++) at += at[0] == '\\' && at[1];
    return at + (*at == '"');
}

static const char *skip_value(const char *at) {
    if (*at == '"') return skip_string(at);
    if (*at != '[' && *at != '{') return at + strcspn(at, ",]} \t\r\n");
    size_t depth = 0;
    do {
        depth += *at == '[' || *at == '{';
        depth -= *at == ']' || *at == '}';
        at = *at == '"' ? skip_string(at) : at + 1;
    } while (depth && *at);
    return at;
}

size_t fth_span(fthost_value value) { return value.json ? (size_t)(skip_value(start(value)) - value.json) : 0; }

/// The value that follows this one and `separator`.
static fthost_value after(fthost_value value, char separator) {
    const char *end = skip_space(skip_value(start(value)));
    return *end == separator ? (fthost_value){end + 1} : MISSING;
}

static fthost_value first(fthost_value container, char open, char close) {
    const char *at = start(container);
    return *at == open && *skip_space(at + 1) != close ? (fthost_value){at + 1} : MISSING;
}

/// Reads the digits of a `\u` escape.
static uint32_t read_unit(const char **at) {
    char digits[5] = {0};
    for (int count = 0; count < 4 && isxdigit((unsigned char)**at); count++) digits[count] = *(*at)++;
    return (uint32_t)strtoul(digits, NULL, 16);
}

static uint32_t read_escape(const char **at) {
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    char letter = *(*at)++;
    const char *known = strchr(letters, letter);
    if (letter != 'u') return (unsigned char)(known ? meanings[known - letters] : letter);
    uint32_t unit = read_unit(at);
    if (unit >> 10 != 0xD800 >> 10 || strncmp(*at, "\\u", 2)) return unit;
    *at += 2;
    return 0x10000 + ((unit & 0x3FF) << 10) + (read_unit(at) & 0x3FF);
}

static char *put_utf8(char *out, uint32_t point) {
    static const unsigned char leads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int more = (point > 0x7F) + (point > 0x7FF) + (point > 0xFFFF);
    *out++ = (char)(leads[more] | point >> 6 * more);
    while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3F));
    return out;
}

/// Decodes a string into `out`, which is returned. No escape is shorter than what it stands for.
static char *unquote(fthost_value string, char *out) {
    char *end = out;
    for (const char *at = start(string) + 1; *at && *at != '"';) {
        char byte = *at++;
        if (byte == '\\' && *at) {
            end = put_utf8(end, read_escape(&at));
        } else {
            *end++ = byte;
        }
    }
    *end = 0;
    return out;
}

static char *copy_string(fthost_value value) {
    return *start(value) == '"' ? unquote(value, fth_resize(NULL, fth_span(value), 1)) : NULL;
}

const char *fth_string(fthost_value value) {
    return *start(value) == '"' ? unquote(value, fth_part(fth_span(value), 1)) : NULL;
}

const char *fthost_string(fthost_value value) {
    char *text = copy_string(value);
    const char *owned = text ? fth_own(text, strlen(text), NULL) : NULL;
    free(text);
    return owned;
}

bool fthost_exists(fthost_value value) { return *start(value) && *start(value) != 'n'; }

bool fthost_is_true(fthost_value value) { return *start(value) == 't'; }

double fthost_number(fthost_value value) {
    const char *at = start(value);
    return *at == '-' || isdigit((unsigned char)*at) ? strtod(at, NULL) : NAN;
}

fthost_value fthost_get(fthost_value object, const char *key) {
    for (fthost_value name = first(object, '{', '}'); name.json; name = fthost_next(after(name, ':'))) {
        char *text = copy_string(name);
        bool found = text && !strcmp(text, key);
        free(text);
        if (found) return after(name, ':');
    }
    return MISSING;
}

fthost_value fthost_next(fthost_value item) { return after(item, ','); }

fthost_value fthost_at(fthost_value list, size_t index) {
    fthost_value item = first(list, '[', ']');
    for (; item.json && index; index--) item = fthost_next(item);
    return item;
}

size_t fthost_length(fthost_value list) {
    size_t count = 0;
    for (fthost_value item = fthost_at(list, 0); item.json; item = fthost_next(item)) count++;
    return count;
}

fthost_tokens fth_tokens(fthost_value list) {
    size_t count = fthost_length(list);
    uint32_t *ids = fth_part(count, sizeof *ids);
    fthost_value item = fthost_at(list, 0);
    for (size_t at = 0; at < count; at++, item = fthost_next(item)) ids[at] = (uint32_t)fthost_number(item);
    return (fthost_tokens){ids, count};
}

fthost_floats fth_floats(fthost_value list) {
    size_t count = fthost_length(list);
    float *values = fth_part(count, sizeof *values);
    fthost_value item = fthost_at(list, 0);
    for (size_t at = 0; at < count; at++, item = fthost_next(item)) values[at] = (float)fthost_number(item);
    return (fthost_floats){values, count};
}
