// Turns a trainer's arguments into JSON. The host judges them.

#include <inttypes.h>

#include "internal.h"

static void write_present(fth_writer *out, const char *key, const char *text) {
    if (text) fth_write_string(fth_key(out, key), text);
}

/// Leaves two objects open.
static void begin_function(fth_writer *out, const char *name) {
    fth_write_item(out, "{\"type\": \"function\", \"function\": {");
    write_present(out, "name", name);
}

static void write_message(fth_writer *out, const fthost_message *message) {
    fth_write_item(out, "{");
    write_present(out, "role", message->role);
    write_present(out, "content", message->content);
    fth_write(fth_key(out, "tool_calls"), "[");
    for (size_t at = 0; at < message->tool_call_count; at++) {
        begin_function(out, message->tool_calls[at].name);
        write_present(out, "arguments", message->tool_calls[at].arguments);
        fth_write(out, "}}");
    }
    fth_write(out, "]}");
}

static void write_schema(fth_writer *out, const fthost_parameter *parameters, size_t count) {
    fth_write(out, "{\"type\": \"object\", \"properties\": {");
    for (size_t at = 0; at < count; at++) {
        fth_write(fth_key(out, parameters[at].name), "{");
        write_present(out, "type", parameters[at].type);
        write_present(out, "description", parameters[at].description);
        fth_write(out, "}");
    }
    fth_write(out, "}, \"required\": [");
    for (size_t at = 0; at < count; at++) {
        if (parameters[at].required) fth_write_string(out, parameters[at].name);
    }
    fth_write(out, "]}");
}

static void write_tool(fth_writer *out, const fthost_tool *tool) {
    begin_function(out, tool->name);
    write_present(out, "description", tool->description);
    fth_key(out, "parameters");
    if (fthost_exists(tool->schema)) {
        fth_write_bytes(out, tool->schema.json, fth_span(tool->schema));
    } else {
        write_schema(out, tool->parameters, tool->parameter_count);
    }
    fth_write(out, "}}");
}

fth_writer fth_chat_json(const fthost_chat *chat) {
    fth_writer out = {0};
    fth_write(&out, "{\"messages\": [");
    for (size_t at = 0; chat && at < chat->message_count; at++) write_message(&out, &chat->messages[at]);
    if (chat && chat->tool_count) fth_write(&out, "], \"tools\": [");
    for (size_t at = 0; chat && at < chat->tool_count; at++) write_tool(&out, &chat->tools[at]);
    fth_write(&out, "]}");
    return out;
}

static void write_nonzero(fth_writer *out, const char *key, double number) {
    if (number != 0) fth_write_number(fth_key(out, key), number);
}

static void write_policy(fth_writer *out, fthost_policy policy) {
    if (policy == FTHOST_CURRENT) return;
    write_present(out, "policy", policy == FTHOST_INITIAL ? "initial" : policy == FTHOST_BASE ? "base" : "unknown");
}

fth_writer fth_scoring_json(const fthost_scoring *options) {
    fthost_scoring given = options ? *options : (fthost_scoring){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_nonzero(&out, "temperature", given.temperature);
    write_policy(&out, given.policy);
    fth_write(&out, "}");
    return out;
}

fth_writer fth_sampling_json(const fthost_sampling *options) {
    fthost_sampling given = options ? *options : (fthost_sampling){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    if (given.greedy) {
        fth_write_number(fth_key(&out, "temperature"), 0);
    } else {
        write_nonzero(&out, "temperature", given.temperature);
    }
    write_nonzero(&out, "max_new_tokens", given.max_new_tokens);
    write_nonzero(&out, "top_k", given.top_k);
    write_nonzero(&out, "top_p", given.top_p);
    write_policy(&out, given.policy);
    if (given.seed || given.zero_seed) fth_write(fth_key(&out, "seed"), "%" PRIu64, given.seed);
    if (given.stop_ids.count || given.stop_text_count || given.no_stop) {
        fth_write(fth_key(&out, "stop"), "[");
        for (size_t at = 0; at < given.stop_ids.count; at++) fth_write_number(&out, given.stop_ids.ids[at]);
        for (size_t at = 0; at < given.stop_text_count; at++) fth_write_string(&out, given.stop_texts[at]);
        fth_write(&out, "]");
    }
    fth_write(&out, "}");
    return out;
}

fth_writer fth_figures_json(const fthost_figure *figures, size_t count) {
    fth_writer out = {0};
    fth_write(&out, "{");
    for (size_t at = 0; at < count; at++) fth_write_number(fth_key(&out, figures[at].name), figures[at].value);
    fth_write(&out, "}");
    return out;
}
