// What the SDK's files share.
#ifndef FTHOST_INTERNAL_H
#define FTHOST_INTERNAL_H

#include <stdarg.h>

#include "abi.h"

#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

// memory.c

/// Like `realloc`, but ends the experiment if there is no memory.
void *fth_resize(void *memory, size_t count, size_t size);
/// Zeroed memory, followed by a zero byte, that will belong to the next owner.
void *fth_part(size_t count, size_t size);
/// Copies `value` to where `fthost_free` takes it. The copy owns every part made since the last owner.
void *fth_own(const void *value, size_t size, void (*release)(void *owned));
#define OWN(value) fth_own(&(value), sizeof(value), NULL)

// value.c

/// The text of a value, as a part. NULL if it is not a text.
const char *fth_string(fthost_value value);
/// The bytes of JSON that it spans.
size_t fth_span(fthost_value value);
/// The numbers of a list, as a part.
fthost_tokens fth_tokens(fthost_value list);
fthost_floats fth_floats(fthost_value list);

// writer.c

/// A text that grows. It starts as zeros, and `chars` is to be passed to `free`.
typedef struct {
    char *chars;
    size_t size, capacity;
} fth_writer;

void fth_write_bytes(fth_writer *out, const char *bytes, size_t size);
PRINTF(2) void fth_write(fth_writer *out, const char *format, ...);
void fth_write_list(fth_writer *out, const char *format, va_list arguments);
/// These four write JSON, and a comma first if one is due. A text that is NULL becomes null.
void fth_write_item(fth_writer *out, const char *json);
void fth_write_string(fth_writer *out, const char *text);
void fth_write_number(fth_writer *out, double number);
/// Returns `out`, to write the value to.
fth_writer *fth_key(fth_writer *out, const char *key);

// error.c

/// Reports an argument that is wrong, and returns false.
PRINTF(4) bool fth_invalid(fthost_error **error, const char *reason, int index, const char *format, ...);
/// Reports the result's error, if it is one.
bool fth_succeeded(const abi_result *result, fthost_error **error);
/// Whether the host can take the text. It would trap on one that is not UTF-8.
bool fth_check_text(const char *name, const char *chars, size_t size, fthost_error **error);

// config.c

/// Writes the text for the host to `out`. On failure there is nothing to free.
bool fth_write_config(fth_writer *out, const fthost_config *config, fthost_error **error);
/// Passes the config to a function of the host that takes nothing else.
bool fth_call_with_config(void (*call)(const char *, size_t, abi_result *), const fthost_config *config,
                          abi_result *result, fthost_error **error);

// arguments.c

fth_writer fth_chat_json(const fthost_chat *chat);
/// In these two, `policy` is a name to use in place of the options' own policy, or NULL.
fth_writer fth_scoring_json(const fthost_scoring *options, const char *policy);
fth_writer fth_sampling_json(const fthost_sampling *options, const char *policy);
fth_writer fth_token_scoring_json(const fthost_token_scoring *options);
fth_writer fth_target_scoring_json(const fthost_target_scoring *options);
fth_writer fth_dpo_json(const fthost_dpo_options *options);
fth_writer fth_policy_gradient_json(const fthost_policy_gradient_options *options);
fth_writer fth_log_entry_json(const fthost_figure *figures, size_t figure_count, const fthost_note *notes,
                              size_t note_count);

// trainer.c

struct fthost_trainer {
    int32_t handle;
    bool open;
};

/// Whether the trainer is open and the host can take the options. If not, it reports why, and frees the options.
bool fth_can_call(const fthost_trainer *trainer, fth_writer options, fthost_error **error);
/// Works like `fthost_example_new`, with the lists as parts.
fthost_example fth_example(fthost_tokens prompt, fthost_tokens completion);
/// Reads a list of `abi_scores`, as a part.
fthost_scores fth_scores(abi_list list);

#endif
