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

static void write_policy(fth_writer *out, fthost_policy policy, const char *name) {
    write_present(out, "policy", name);
    if (policy == FTHOST_CURRENT) return;
    write_present(out, "policy", policy == FTHOST_INITIAL ? "initial" : policy == FTHOST_BASE ? "base" : "unknown");
}

fth_writer fth_scoring_json(const fthost_scoring *options, const char *policy) {
    fthost_scoring given = options ? *options : (fthost_scoring){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_nonzero(&out, "temperature", given.temperature);
    write_policy(&out, given.policy, policy);
    fth_write(&out, "}");
    return out;
}

fth_writer fth_sampling_json(const fthost_sampling *options, const char *policy) {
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
    write_policy(&out, given.policy, policy);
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

static void write_flag(fth_writer *out, const char *key, bool is_set) {
    if (is_set) fth_write_item(fth_key(out, key), "true");
}

fth_writer fth_token_scoring_json(const fthost_token_scoring *options) {
    fthost_token_scoring given = options ? *options : (fthost_token_scoring){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_nonzero(&out, "top_k", given.top_k);
    write_nonzero(&out, "temperature", given.temperature);
    write_present(&out, "policy", given.policy);
    fth_write(&out, "}");
    return out;
}

fth_writer fth_target_scoring_json(const fthost_target_scoring *options) {
    fthost_target_scoring given = options ? *options : (fthost_target_scoring){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_flag(&out, "all_positions", given.all_positions);
    write_nonzero(&out, "temperature", given.temperature);
    write_present(&out, "policy", given.policy);
    fth_write(&out, "}");
    return out;
}

/// Writes a number that has a flag to say that it is zero.
static void write_zeroable(fth_writer *out, const char *key, double number, bool is_zero) {
    if (is_zero || number != 0) fth_write_number(fth_key(out, key), is_zero ? 0 : number);
}

static void write_loss_options(fth_writer *out, double temperature, bool sum_loss, bool forward_only) {
    write_nonzero(out, "temperature", temperature);
    if (sum_loss) write_present(out, "reduction", "sum");
    write_flag(out, "forward_only", forward_only);
}

fth_writer fth_dpo_json(const fthost_dpo_options *options) {
    fthost_dpo_options given = options ? *options : (fthost_dpo_options){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_present(&out, "reference", given.reference);
    write_present(&out, "pref_loss", given.pref_loss);
    write_nonzero(&out, "pref_beta", given.pref_beta);
    write_nonzero(&out, "pref_ftx", given.pref_ftx);
    write_nonzero(&out, "dpo_label_smoothing", given.dpo_label_smoothing);
    write_zeroable(&out, "simpo_gamma", given.simpo_gamma, given.zero_simpo_gamma);
    write_loss_options(&out, given.temperature, given.sum_loss, given.forward_only);
    fth_write(&out, "}");
    return out;
}

fth_writer fth_policy_gradient_json(const fthost_policy_gradient_options *options) {
    fthost_policy_gradient_options given = options ? *options : (fthost_policy_gradient_options){0};
    fth_writer out = {0};
    fth_write(&out, "{");
    write_zeroable(&out, "clip", given.clip, given.zero_clip);
    write_nonzero(&out, "clip_low", given.clip_low);
    write_nonzero(&out, "clip_high", given.clip_high);
    write_loss_options(&out, given.temperature, given.sum_loss, given.forward_only);
    fth_write(&out, "}");
    return out;
}

static void write_note(fth_writer *out, const fthost_note *note) {
    fth_key(out, note->name);
    if (note->text) {
        // The host would take a bare text such as "inf" for a number that is not finite.
        fth_write(out, "{");
        fth_write_string(fth_key(out, "text"), note->text);
        fth_write(out, "}");
        return;
    }
    fth_write(out, "[");
    for (size_t at = 0; at < note->text_count; at++) fth_write_string(out, note->texts[at]);
    fth_write(out, "]");
}

fth_writer fth_log_entry_json(const fthost_figure *figures, size_t figure_count, const fthost_note *notes,
                              size_t note_count) {
    fth_writer out = {0};
    fth_write(&out, "{");
    for (size_t at = 0; at < figure_count; at++) fth_write_number(fth_key(&out, figures[at].name), figures[at].value);
    for (size_t at = 0; at < note_count; at++) write_note(&out, &notes[at]);
    fth_write(&out, "}");
    return out;
}
