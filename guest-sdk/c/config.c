// Configs. Only the host parses YAML: to override a file's keys, its text is nested under YAML's merge key.
//
//     <<:
//      lora_rank: 8
//     "lora_rank": 4

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/// Both are JSON.
typedef struct {
    fth_writer key, value;
} setting;

struct fthost_config {
    fth_writer file;
    setting *settings;
    size_t count;
};

static void release(void *owned) {
    fthost_config *config = owned;
    for (size_t at = 0; at < config->count; at++) {
        free(config->settings[at].key.chars);
        free(config->settings[at].value.chars);
    }
    free(config->settings);
    free(config->file.chars);
}

static fthost_config *own(fthost_config config) { return fth_own(&config, sizeof config, release); }

/// Empties the key's value, and returns it to be written.
static fth_writer *value_of(fthost_config *config, const char *key) {
    fth_writer quoted = {0};
    fth_write_string(&quoted, key);
    for (size_t at = 0; at < config->count; at++) {
        if (!strcmp(config->settings[at].key.chars, quoted.chars)) {
            free(quoted.chars);
            config->settings[at].value.size = 0;
            return &config->settings[at].value;
        }
    }
    config->settings = fth_resize(config->settings, config->count + 1, sizeof(setting));
    config->settings[config->count] = (setting){.key = quoted};
    return &config->settings[config->count++].value;
}

void fthost_set_text(fthost_config *config, const char *key, const char *value) {
    fth_write_string(value_of(config, key), value);
}

void fthost_set_int(fthost_config *config, const char *key, int64_t value) {
    fth_write(value_of(config, key), "%" PRId64, value);
}

void fthost_set_number(fthost_config *config, const char *key, double value) {
    fth_write_number(value_of(config, key), value);
}

void fthost_set_bool(fthost_config *config, const char *key, bool value) {
    fth_write_item(value_of(config, key), value ? "true" : "false");
}

void fthost_set_default(fthost_config *config, const char *key) { fth_write_item(value_of(config, key), "null"); }

fthost_config *fthost_config_new(const char *model_name_or_path) {
    fthost_config *config = own((fthost_config){0});
    fthost_set_text(config, "model_name_or_path", model_name_or_path);
    fthost_set_bool(config, "do_train", true);
    return config;
}

/// Returns zero, or why it failed as an `errno`.
static int read_file(const char *path, fth_writer *text) {
    FILE *file = fopen(path, "rb");
    if (!file) return errno;
    char chunk[4096];
    size_t size;
    do {
        size = fread(chunk, 1, sizeof chunk, file);
        fth_write_bytes(text, chunk, size);
    } while (size == sizeof chunk);
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    return cause;
}

fthost_config *fthost_config_from_file(const char *path, fthost_error **error) {
    if (!fth_check_text("path", path, 0, error)) return NULL;
    fth_writer text = {0};
    int cause = read_file(path, &text);
    if (cause) {
        fth_invalid(error, "bad-file", -1, "%s: %s; a folder outside the current one needs `--dir`", path,
                    strerror(cause));
    } else if (fth_check_text(path, text.chars, text.size, error)) {
        return own((fthost_config){.file = text});
    }
    free(text.chars);
    return NULL;
}

static fth_writer copy(fth_writer text) {
    fth_writer same = {0};
    fth_write_bytes(&same, text.chars, text.size);
    return same;
}

fthost_config *fthost_config_copy(const fthost_config *config) {
    setting *settings = fth_resize(NULL, config->count, sizeof(setting));
    for (size_t at = 0; at < config->count; at++) {
        settings[at] = (setting){copy(config->settings[at].key), copy(config->settings[at].value)};
    }
    return own((fthost_config){copy(config->file), settings, config->count});
}

static bool has_marker(const char *line, const char *marker) {
    return !strncmp(line, marker, 3) && strchr(" \t\r\n", line[3]);
}

/// Indents the file, without what may only stand at the top level: a byte order mark, directives and document markers.
static void write_nested(fth_writer *out, fth_writer file) {
    const char *line = file.chars + (strncmp(file.chars, "\xEF\xBB\xBF", 3) ? 0 : 3), *end = file.chars + file.size;
    fth_write(out, "<<:\n");
    for (bool begun = false; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line)), *stop = newline ? newline : end;
        // The marker of a second document stays, so that the host refuses it.
        if (has_marker(line, "...") || (!begun && has_marker(line, "---"))) line += 3;
        if (!begun && *line == '%') line = stop;
        begun |= !strchr("#\n", line[strspn(line, " \t\r")]);
        fth_write(out, " ");
        fth_write_bytes(out, line, (size_t)(stop - line));
        fth_write(out, "\n");
        line = stop + 1;
    }
}

bool fth_write_config(fth_writer *out, const fthost_config *config, fthost_error **error) {
    if (!config) return fth_invalid(error, "bad-argument", -1, "the config is NULL");
    if (!config->count) {
        *out = copy(config->file);
    } else if (config->file.size) {
        write_nested(out, config->file);
    }
    for (size_t at = 0; at < config->count; at++) {
        fth_write(out, "%s: %s\n", config->settings[at].key.chars, config->settings[at].value.chars);
    }
    if (fth_check_text("the config", out->chars, out->size, error)) return true;
    free(out->chars);
    return false;
}

bool fth_call_with_config(void (*call)(const char *, size_t, abi_result *), const fthost_config *config,
                          abi_result *result, fthost_error **error) {
    fth_writer text = {0};
    if (!fth_write_config(&text, config, error)) return false;
    call(text.chars, text.size, result);
    free(text.chars);
    return fth_succeeded(result, error);
}
