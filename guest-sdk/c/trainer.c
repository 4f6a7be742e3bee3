// The `training` interface, but for the calls in distillation.c and losses.c.

#include <stdlib.h>
#include <string.h>

#include "internal.h"

typedef void text_method(int32_t, const char *, size_t, abi_result *);
typedef void scoring_method(int32_t, const fthost_example *, size_t, const char *, size_t, abi_result *);

static bool is_open(const fthost_trainer *trainer, fthost_error **error) {
    if (trainer && trainer->open) return true;
    return fth_invalid(error, "closed", -1, "the trainer is %s", trainer ? "closed" : "NULL");
}

bool fth_can_call(const fthost_trainer *trainer, fth_writer options, fthost_error **error) {
    if (is_open(trainer, error) && fth_check_text("options", options.chars, options.size, error)) return true;
    free(options.chars);
    return false;
}

static bool call_with_text(fthost_trainer *trainer, text_method *method, const char *name, const char *text,
                           abi_result *result, fthost_error **error) {
    size_t size = text ? strlen(text) : 0;
    if (!is_open(trainer, error) || !fth_check_text(name, text, size, error)) return false;
    method(trainer->handle, text, size, result);
    return fth_succeeded(result, error);
}

void fthost_trainer_close(fthost_trainer *trainer) {
    if (!trainer || !trainer->open) return;
    trainer->open = false;
    abi_trainer_drop(trainer->handle);
}

static void release(void *trainer) { fthost_trainer_close(trainer); }

fthost_trainer *fthost_trainer_open(const fthost_config *config, fthost_error **error) {
    abi_result result;
    if (!fth_call_with_config(abi_trainer_open, config, &result, error)) return NULL;
    return fth_own(&(fthost_trainer){result.handle, true}, sizeof(fthost_trainer), release);
}

static uint64_t whole(fthost_value object, const char *key) { return (uint64_t)fthost_number(fthost_get(object, key)); }

fthost_trainer_info *fthost_info(fthost_trainer *trainer, fthost_error **error) {
    if (!is_open(trainer, error)) return NULL;
    fthost_text json;
    abi_info(trainer->handle, &json);
    fthost_value details = {json.chars}, bos = fthost_get(details, "bos_token_id"), rows = fthost_get(details, "rows");
    fthost_trainer_info info = {
        .step = whole(details, "step"),
        .cutoff_len = (size_t)whole(details, "cutoff_len"),
        .vocab_size = (size_t)whole(details, "vocab_size"),
        .bos_token_id = fthost_exists(bos) ? (int64_t)fthost_number(bos) : -1,
        .stop_token_ids = fth_tokens(fthost_get(details, "stop_token_ids")),
        .train_rows = whole(rows, "train"),
        .eval_rows = whole(rows, "eval"),
        .planned_bytes = whole(details, "planned_bytes"),
        .details = details,
    };
    return OWN(info);
}

bool fthost_reset(fthost_trainer *trainer, const fthost_config *config, fthost_error **error) {
    fth_writer text = {0};
    if (!is_open(trainer, error) || !fth_write_config(&text, config, error)) return false;
    abi_result result;
    abi_reset(trainer->handle, text.chars, text.size, &result);
    free(text.chars);
    return fth_succeeded(&result, error);
}

fthost_tokens *fthost_encode(fthost_trainer *trainer, const char *text, fthost_error **error) {
    abi_result result;
    if (!call_with_text(trainer, abi_encode, "text", text, &result, error)) return NULL;
    fthost_tokens tokens = {result.list.items, result.list.count};
    return OWN(tokens);
}

fthost_text *fthost_decode(fthost_trainer *trainer, fthost_tokens tokens, fthost_error **error) {
    if (!is_open(trainer, error)) return NULL;
    abi_result result;
    abi_decode(trainer->handle, tokens.ids, tokens.count, &result);
    return fth_succeeded(&result, error) ? OWN(result.text) : NULL;
}

fthost_example fth_example(fthost_tokens prompt, fthost_tokens completion) {
    size_t count = prompt.count + completion.count;
    uint32_t *ids = fth_part(count, sizeof *ids);
    float *weights = fth_part(count, sizeof *weights);
    for (size_t at = 0; at < count; at++) {
        ids[at] = at < prompt.count ? prompt.ids[at] : completion.ids[at - prompt.count];
        weights[at] = at < prompt.count ? 0.0f : 1.0f;
    }
    return (fthost_example){{ids, count}, {weights, count}};
}

fthost_example *fthost_example_new(fthost_tokens prompt, fthost_tokens completion) {
    fthost_example example = fth_example(prompt, completion);
    return OWN(example);
}

static fthost_row read_row(abi_row from) {
    fthost_value details = {from.details.chars}, rejected = fthost_get(details, "rejected");
    fthost_row row = {
        .example = from.example,
        .truncated = fthost_is_true(fthost_get(details, "truncated")),
        .columns = fthost_get(details, "columns"),
        .details = details,
    };
    if (fthost_exists(rejected)) {
        row.rejected = fth_part(1, sizeof *row.rejected);
        row.rejected->tokens = fth_tokens(fthost_get(rejected, "tokens"));
        row.rejected->weights = fth_floats(fthost_get(rejected, "weights"));
    }
    return row;
}

int fthost_label(const fthost_row *row) {
    fthost_value label = fthost_get(row->details, "label");
    return fthost_exists(label) ? fthost_is_true(label) : -1;
}

fthost_row *fthost_encode_chat(fthost_trainer *trainer, const fthost_chat *chat, fthost_error **error) {
    fth_writer json = fth_chat_json(chat);
    abi_result result;
    bool encoded = call_with_text(trainer, abi_encode_chat, "chat", json.chars, &result, error);
    free(json.chars);
    if (!encoded) return NULL;
    fthost_row row = read_row(result.row);
    return OWN(row);
}

fthost_rows *fthost_examples(fthost_trainer *trainer, fthost_split split, uint64_t start, uint32_t count,
                             fthost_error **error) {
    if (!is_open(trainer, error)) return NULL;
    const char *name = split == FTHOST_TRAIN ? "train" : split == FTHOST_EVAL ? "eval" : "unknown";
    abi_result result;
    abi_examples(trainer->handle, name, strlen(name), start, count, &result);
    if (!fth_succeeded(&result, error)) return NULL;
    const abi_row *from = result.list.items;
    size_t found = result.list.count;
    fthost_rows rows = {fth_part(found, sizeof *rows.items), found, fth_part(found, sizeof *rows.batch)};
    for (size_t at = 0; at < found; at++) {
        rows.items[at] = read_row(from[at]);
        rows.batch[at] = from[at].example;
    }
    return OWN(rows);
}

fthost_scores fth_scores(abi_list list) {
    const abi_scores *from = list.items;
    fthost_scores scores = {fth_part(list.count, sizeof *scores.items), list.count};
    for (size_t at = 0; at < scores.count; at++) scores.items[at] = from[at].log_probs;
    return scores;
}

/// Refuses a call that selects its policy both by a name and in its options.
static bool has_one_policy(const char *name, fthost_policy policy, fthost_error **error) {
    if (!name || policy == FTHOST_CURRENT) return true;
    return fth_invalid(error, "bad-argument", -1, "the policy is given twice; leave options->policy at zero");
}

/// Makes the call, and frees `options`.
static fthost_scores *score(fthost_trainer *trainer, scoring_method *method, const fthost_example *batch, size_t count,
                            fth_writer options, fthost_error **error) {
    if (!fth_can_call(trainer, options, error)) return NULL;
    abi_result result;
    method(trainer->handle, batch, count, options.chars, options.size, &result);
    free(options.chars);
    if (!fth_succeeded(&result, error)) return NULL;
    fthost_scores scores = fth_scores(result.list);
    return OWN(scores);
}

fthost_scores *fthost_log_probs_under(fthost_trainer *trainer, const char *policy, const fthost_example *batch,
                                      size_t count, const fthost_scoring *options, fthost_error **error) {
    if (options && !has_one_policy(policy, options->policy, error)) return NULL;
    return score(trainer, abi_log_probs, batch, count, fth_scoring_json(options, policy), error);
}

fthost_scores *fthost_log_probs(fthost_trainer *trainer, const fthost_example *batch, size_t count,
                                const fthost_scoring *options, fthost_error **error) {
    return fthost_log_probs_under(trainer, NULL, batch, count, options, error);
}

fthost_scores *fthost_forward_backward(fthost_trainer *trainer, const fthost_example *batch, size_t count,
                                       const fthost_scoring *options, fthost_error **error) {
    return score(trainer, abi_forward_backward, batch, count, fth_scoring_json(options, NULL), error);
}

fthost_floats *fthost_rewards(fthost_trainer *trainer, const char *policy, const fthost_tokens *sequences, size_t count,
                              fthost_error **error) {
    fth_writer json = fth_scoring_json(NULL, policy);
    if (!fth_can_call(trainer, json, error)) return NULL;
    abi_result result;
    abi_rewards(trainer->handle, sequences, count, json.chars, json.size, &result);
    free(json.chars);
    if (!fth_succeeded(&result, error)) return NULL;
    fthost_floats rewards = {result.list.items, result.list.count};
    return OWN(rewards);
}

static double or_default(double given, double otherwise) { return given == 0 ? otherwise : given; }

bool fthost_optim_step(fthost_trainer *trainer, const fthost_adamw *settings, double *grad_norm, fthost_error **error) {
    if (!is_open(trainer, error)) return false;
    if (!settings) return fth_invalid(error, "bad-argument", -1, "settings is NULL; expected a learning_rate");
    double beta1 = settings->zero_beta1 ? 0 : or_default(settings->beta1, 0.9);
    double beta2 = settings->zero_beta2 ? 0 : or_default(settings->beta2, 0.999);
    abi_result result;
    abi_optim_step(trainer->handle, settings->learning_rate, beta1, beta2, or_default(settings->epsilon, 1e-8),
                   settings->weight_decay, !settings->no_clipping, or_default(settings->max_grad_norm, 1), &result);
    if (!fth_succeeded(&result, error)) return false;
    if (grad_norm) *grad_norm = result.number;
    return true;
}

bool fthost_discard_gradient(fthost_trainer *trainer, fthost_error **error) {
    if (!is_open(trainer, error)) return false;
    abi_discard_gradient(trainer->handle);
    return true;
}

fthost_completions *fthost_sample_under(fthost_trainer *trainer, const char *policy, const fthost_tokens *prompts,
                                        size_t count, const fthost_sampling *options, fthost_error **error) {
    if (!is_open(trainer, error)) return NULL;
    if (options && !has_one_policy(policy, options->policy, error)) return NULL;
    if (policy && !fth_check_text("policy", policy, strlen(policy), error)) return NULL;
    fth_writer json = fth_sampling_json(options, policy);
    abi_result result;
    bool is_text = fth_check_text("stop_texts", json.chars, json.size, error);
    if (is_text) abi_sample(trainer->handle, prompts, count, json.chars, json.size, &result);
    free(json.chars);
    if (!is_text || !fth_succeeded(&result, error)) return NULL;
    const abi_completion *from = result.list.items;
    fthost_completions all = {fth_part(result.list.count, sizeof *all.items), result.list.count};
    for (size_t at = 0; at < all.count; at++, from++) {
        all.items[at] = (fthost_completion){
            from->tokens, from->text, from->log_probs, from->finish_reason.chars, {from->details.chars},
        };
    }
    return OWN(all);
}

fthost_completions *fthost_sample(fthost_trainer *trainer, const fthost_tokens *prompts, size_t count,
                                  const fthost_sampling *options, fthost_error **error) {
    return fthost_sample_under(trainer, NULL, prompts, count, options, error);
}

bool fthost_snapshot(fthost_trainer *trainer, const char *name, fthost_error **error) {
    return call_with_text(trainer, abi_snapshot, "name", name, &(abi_result){0}, error);
}

bool fthost_drop_snapshot(fthost_trainer *trainer, const char *name, fthost_error **error) {
    return call_with_text(trainer, abi_drop_snapshot, "name", name, &(abi_result){0}, error);
}

bool fthost_log_with_notes(fthost_trainer *trainer, const fthost_figure *figures, size_t figure_count,
                           const fthost_note *notes, size_t note_count, fthost_error **error) {
    fth_writer json = fth_log_entry_json(figures, figure_count, notes, note_count);
    const char *name = note_count ? "the figures and notes" : "figures";
    bool logged = call_with_text(trainer, abi_log, name, json.chars, &(abi_result){0}, error);
    free(json.chars);
    return logged;
}

bool fthost_log(fthost_trainer *trainer, const fthost_figure *figures, size_t count, fthost_error **error) {
    return fthost_log_with_notes(trainer, figures, count, NULL, 0, error);
}

bool fthost_save(fthost_trainer *trainer, const char *dir, fthost_error **error) {
    return call_with_text(trainer, abi_save, "dir", dir, &(abi_result){0}, error);
}

bool fthost_load(fthost_trainer *trainer, const char *dir, fthost_error **error) {
    return call_with_text(trainer, abi_load, "dir", dir, &(abi_result){0}, error);
}
