// Tests the C SDK from inside a guest, in a copy of tests/reference/llama.

#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fthost.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SAME(left, right) (!strcmp(left, right))
#define NEAR(found, wanted, limit) assert(fabs((found) - (wanted)) <= (limit))

/// The call must fail, with `&error` as its last argument. The error stays there to be looked at.
#define REFUSED(call, its_kind, its_reason, words)                                                     \
    do {                                                                                               \
        fthost_free(error);                                                                            \
        error = NULL;                                                                                  \
        assert(!(call) && error);                                                                      \
        bool as_expected = error->kind == its_kind && SAME(error->reason, its_reason);                 \
        as_expected &= strstr(error->message, words) != NULL;                                          \
        if (!as_expected) fprintf(stderr, "%d, %s: %s\n", error->kind, error->reason, error->message); \
        assert(as_expected);                                                                           \
    } while (0)
#define BAD_ARGUMENT(call, words) REFUSED(call, FTHOST_INVALID, "bad-argument", words)
#define CLOSED(call) REFUSED(call, FTHOST_INVALID, "closed", "is closed")

static fthost_error *error;
static fthost_value expected;
static fthost_example batch[3];

static fthost_value read_json(const char *path) {
    enum { MOST = 1 << 16 };
    FILE *file = fopen(path, "r");
    char *text = calloc(MOST, 1);
    assert(file && fread(text, 1, MOST - 1, file) && feof(file));
    fclose(file);
    return (fthost_value){text};
}

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert(file && fputs(text, file) >= 0 && !fclose(file));
}

static double number(fthost_value object, const char *key) { return fthost_number(fthost_get(object, key)); }

static fthost_value fact(const char *section, const char *key) {
    return fthost_get(fthost_get(expected, section), key);
}

static bool says(fthost_value value, const char *wanted) {
    FTHOST_SCOPED const char *text = fthost_string(value);
    return text && SAME(text, wanted);
}

static fthost_tokens tokens_of(fthost_value list) {
    size_t count = fthost_length(list);
    uint32_t *ids = calloc(count, sizeof *ids);
    for (size_t at = 0; at < count; at++) ids[at] = (uint32_t)fthost_number(fthost_at(list, at));
    return (fthost_tokens){ids, count};
}

/// From `input_ids`, and `labels` that are negative for the prompt.
static fthost_example example_of(fthost_value row) {
    fthost_tokens all = tokens_of(fthost_get(row, "input_ids"));
    size_t cut = 0;
    while (fthost_number(fthost_at(fthost_get(row, "labels"), cut)) < 0) cut++;
    return *fthost_example_new((fthost_tokens){all.ids, cut}, (fthost_tokens){all.ids + cut, all.count - cut});
}

static bool same_tokens(fthost_tokens left, fthost_tokens right) {
    return left.count == right.count && !memcmp(left.ids, right.ids, left.count * sizeof *left.ids);
}

static bool same_example(fthost_example left, fthost_example right) {
    return same_tokens(left.tokens, right.tokens) && left.weights.count == right.weights.count &&
           !memcmp(left.weights.values, right.weights.values, left.weights.count * sizeof(float));
}

static double sum(fthost_floats list) {
    double total = 0;
    for (size_t at = 0; at < list.count; at++) total += list.values[at];
    return total;
}

static uint64_t held(void) {
    FTHOST_SCOPED fthost_usage *usage = fthost_budget();
    return usage->held_bytes;
}

static fthost_config *config_for(const char *output_dir) {
    fthost_config *config = fthost_config_from_file("train.yaml", FTHOST_OR_EXIT);
    fthost_set_text(config, "output_dir", output_dir);
    fthost_set_bool(config, "overwrite_output_dir", true);
    return config;
}

static fthost_trainer *open_trainer(void) {
    FTHOST_SCOPED fthost_config *config = config_for("saves/trainer");
    return fthost_trainer_open(config, FTHOST_OR_EXIT);
}

static double batch_weight(void) { return sum(batch[0].weights) + sum(batch[1].weights) + sum(batch[2].weights); }

static double batch_loss(fthost_trainer *trainer, const fthost_scoring *options) {
    FTHOST_SCOPED fthost_scores *scores = fthost_log_probs(trainer, batch, 3, options, FTHOST_OR_EXIT);
    assert(scores->count == 3 && scores->items[2].count == batch[2].tokens.count);
    return -(sum(scores->items[0]) + sum(scores->items[1]) + sum(scores->items[2])) / batch_weight();
}

/// Adds the gradient of `batch_loss`.
static void add_gradient(fthost_trainer *trainer) {
    for (size_t row = 0; row < COUNT(batch); row++) {
        FTHOST_SCOPED fthost_example *copy = fthost_example_new(batch[row].tokens, (fthost_tokens){0});
        for (size_t at = 0; at < copy->weights.count; at++) {
            copy->weights.values[at] = (float)(batch[row].weights.values[at] / batch_weight());
        }
        fthost_free(fthost_forward_backward(trainer, copy, 1, NULL, FTHOST_OR_EXIT));
    }
}

static void values_are_read(void) {
    fthost_value all = {
        "{\"a\\\"]\": [1, {\"b\": \"}\"}, [], -2.5e1 ], \"n\": null, \"t\":true, \"f\":false,"
        "\"s\": \"\\u00e9\\n\\\\\\ud83d\\ude00\\u4f60é\"}"};
    fthost_value list = fthost_get(all, "a\"]");
    assert(fthost_length(list) == 4 && fthost_length(fthost_at(list, 2)) == 0 && fthost_length(all) == 0);
    assert(fthost_number(fthost_at(list, 3)) == -25 && !fthost_exists(fthost_at(list, 4)));
    assert(says(fthost_get(fthost_next(fthost_at(list, 0)), "b"), "}") && !fthost_exists(fthost_get(all, "b")));
    assert(!fthost_exists(fthost_get(all, "n")) && fthost_exists(fthost_get(all, "f")));
    assert(fthost_is_true(fthost_get(all, "t")) && !fthost_is_true(fthost_get(all, "f")));
    assert(says(fthost_get(all, "s"), "é\n\\😀你é") && !fthost_string(list));
    assert(isnan(number(all, "s")) && isnan(number(fthost_get(all, "absent"), "deeper")));
}

static void runs_match_the_reference(void) {
    FTHOST_SCOPED fthost_config *config = config_for("saves/a \"run\": #1\\é");
    FTHOST_SCOPED fthost_memory_plan *plan = fthost_plan(config, FTHOST_OR_EXIT);
    assert(plan->fits && plan->planned_bytes == number(plan->details, "planned_bytes"));

    FTHOST_SCOPED fthost_report *report = fthost_run_exp(config, FTHOST_OR_EXIT);
    assert(report->steps == 6 && isnan(report->eval_loss) && SAME(report->output_dir, "saves/a \"run\": #1\\é"));
    assert(report->train_loss == number(report->details, "train_loss"));
    assert(report->planned_bytes == plan->planned_bytes && report->peak_bytes == number(report->details, "peak_bytes"));
    for (size_t at = 0; at < 6; at++) {
        NEAR(number(fthost_at(fthost_get(report->details, "log_history"), at), "loss"),
             number(fthost_at(fact("llamafactory", "steps"), at), "loss"), 5e-4);
    }
    FTHOST_SCOPED fthost_usage *usage = fthost_budget();
    assert(usage->held_bytes == 0 && usage->peak_bytes >= plan->planned_bytes);
    assert(usage->limit_bytes == number(fthost_at(fthost_get(usage->details, "devices"), 0), "limit_bytes"));
}

static double parameters(const fthost_config *config) {
    FTHOST_SCOPED fthost_memory_plan *plan = fthost_plan(config, FTHOST_OR_EXIT);
    return number(plan->details, "trainable_parameters");
}

static void setters_override_any_file(void) {
    FTHOST_SCOPED fthost_config *bare = fthost_config_new("model");
    fthost_set_text(bare, "dataset", "tiny");
    fthost_set_text(bare, "template", "chatml");
    double per_rank = parameters(bare) / 8;
    const char *files[] = {
        "model_name_or_path: model\ndataset: tiny\ntemplate: chatml\nlora_rank: 2",
        ("\xEF\xBB\xBF# A\r\n%YAML 1.2\r\n---\r\nmodel_name_or_path: model\r\ndataset: >-\r\n  tiny\r\n"
         "template: chatml\r\nlora_rank: 2\r\n...\r\n"),
        "{\n\t\"model_name_or_path\":\"model\",\n\t\"dataset\":\"tiny\",\"template\":\"chatml\",\"lora_rank\":2\n}\n",
    };
    for (size_t at = 0; at < COUNT(files); at++) {
        write_file("saves/config", files[at]);
        FTHOST_SCOPED fthost_config *config = fthost_config_from_file("saves/config", FTHOST_OR_EXIT);
        assert(parameters(config) == 2 * per_rank);
        fthost_set_int(config, "lora_rank", 30);
        fthost_set_int(config, "lora_rank", 3);
        FTHOST_SCOPED fthost_config *copy = fthost_config_copy(config);
        assert(parameters(copy) == 3 * per_rank);
        fthost_set_default(copy, "lora_rank");
        assert(parameters(copy) == 8 * per_rank && parameters(config) == 3 * per_rank);
    }
    write_file("saves/config", "model_name_or_path: model\n---\ndataset: tiny\n");
    FTHOST_SCOPED fthost_config *two_documents = fthost_config_from_file("saves/config", FTHOST_OR_EXIT);
    fthost_set_int(two_documents, "lora_rank", 3);
    REFUSED(fthost_plan(two_documents, &error), FTHOST_INVALID, "bad-config", "YAML");
}

static void bad_configs_are_refused(void) {
    REFUSED(fthost_config_from_file("absent.yaml", &error), FTHOST_INVALID, "bad-file", "absent.yaml");
    REFUSED(fthost_config_from_file("data", &error), FTHOST_INVALID, "bad-file", "data");
    BAD_ARGUMENT(fthost_run_exp(NULL, &error), "NULL");
    FTHOST_SCOPED fthost_config *config = config_for("saves/refused");
    fthost_set_number(config, "learning_rate", NAN);
    REFUSED(fthost_run_exp(config, &error), FTHOST_INVALID, "bad-value", "learning_rate");
    assert(error->index == -1 && says(fthost_get(error->details, "reason"), "bad-value"));
    fthost_set_number(config, "learning_rate", 1e-5);

    fthost_set_text(config, "memory_budget", "1MiB");
    REFUSED(fthost_run_start(config, &error), FTHOST_OVER_BUDGET, "over-budget", "1 MiB is available");
    assert(error->available_bytes == 1 << 20 && error->needed_bytes == number(error->details, "leanest_bytes"));
    assert(*error->advice && strstr(error->message, error->advice));
    fthost_set_default(config, "memory_budget");

    fthost_set_text(config, "dataset_dir", "../beside");
    REFUSED(fthost_trainer_open(config, &error), FTHOST_DENIED, "not-granted", "../beside");
    fthost_set_text(config, "dataset_dir", "\xFF");
    BAD_ARGUMENT(fthost_plan(config, &error), "UTF-8");
}

static void runs_are_watched_stopped_and_closed(void) {
    FTHOST_SCOPED fthost_config *config = config_for("saves/watched");
    fthost_set_number(config, "val_size", 0.34);
    fthost_set_text(config, "eval_strategy", "steps");
    fthost_set_int(config, "eval_steps", 1);
    FTHOST_SCOPED fthost_report *evaluated = fthost_run_exp(config, FTHOST_OR_EXIT);
    assert(evaluated->eval_loss == number(evaluated->details, "eval_loss"));

    fthost_set_int(config, "max_steps", 100000);
    FTHOST_SCOPED fthost_run *run = fthost_run_start(config, FTHOST_OR_EXIT);
    assert(held() > 0 && fthost_wait_any(&run, 1, FTHOST_OR_EXIT) == 0);
    FTHOST_SCOPED fthost_log_entry *first = fthost_run_next_log(run, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_log_entry *second = fthost_run_next_log(run, FTHOST_OR_EXIT);
    assert(first->step == 1 && first->loss > 0 && isnan(first->eval_loss) && number(first->details, "grad_norm") > 0);
    assert(second->step == 1 && second->eval_loss > 0 && isnan(second->loss));
    fthost_run_stop(run, FTHOST_OR_EXIT);
    for (fthost_log_entry *entry; (entry = fthost_run_next_log(run, FTHOST_OR_EXIT));) fthost_free(entry);
    FTHOST_SCOPED fthost_report *report = fthost_run_wait(run, FTHOST_OR_EXIT);
    assert(fthost_is_true(fthost_get(report->details, "stopped")) && held() == 0);
    {
        fthost_set_int(config, "logging_steps", 100000);
        fthost_set_text(config, "eval_strategy", "no");
        FTHOST_SCOPED fthost_run *silent = fthost_run_start(config, FTHOST_OR_EXIT);
        fthost_run *both[] = {silent, run};
        assert(fthost_wait_any(both, 2, FTHOST_OR_EXIT) == 1 && fthost_wait_any(NULL, 0, FTHOST_OR_EXIT) == -1);
        fthost_run_close(run);
        fthost_run_close(run);
        CLOSED(fthost_wait_any(both, 2, &error) != -1);
        assert(error->index == 1 && held() > 0);
    }
    assert(held() == 0);
    CLOSED(fthost_run_next_log(run, &error));
    CLOSED(fthost_run_stop(run, &error));
    CLOSED(fthost_run_wait(run, &error));
}

static void texts_and_rows_are_encoded(fthost_trainer *trainer) {
    FTHOST_SCOPED fthost_trainer_info *info = fthost_info(trainer, FTHOST_OR_EXIT);
    assert(info->step == 0 && info->cutoff_len == 256 && info->vocab_size == 320 && info->bos_token_id == -1);
    assert(info->train_rows == 6 && info->eval_rows == 0 && info->planned_bytes == held());
    assert(same_tokens(info->stop_token_ids, (fthost_tokens){(uint32_t[]){2, 1}, 2}));
    assert(number(fthost_get(info->details, "limits"), "stops") > 0);

    const char *texts[] = {"Le \"café\"\n你好 😀", ""};
    for (size_t at = 0; at < COUNT(texts); at++) {
        FTHOST_SCOPED fthost_tokens *tokens = fthost_encode(trainer, texts[at], FTHOST_OR_EXIT);
        FTHOST_SCOPED fthost_text *text = fthost_decode(trainer, *tokens, FTHOST_OR_EXIT);
        assert(SAME(text->chars, texts[at]) && text->size == strlen(texts[at]));
    }

    FTHOST_SCOPED fthost_rows *rows = fthost_examples(trainer, FTHOST_TRAIN, 0, FTHOST_ALL, FTHOST_OR_EXIT);
    assert(rows->count == 6 && says(fthost_get(rows->items[5].columns, "output"), "你好"));
    for (size_t at = 0; at < rows->count; at++) {
        fthost_example wanted = example_of(fthost_at(fact("llamafactory", "examples"), at));
        assert(same_example(rows->items[at].example, wanted) && same_example(rows->batch[at], wanted));
        assert(!rows->items[at].truncated && !rows->items[at].rejected);
    }
    FTHOST_SCOPED fthost_rows *some = fthost_examples(trainer, FTHOST_TRAIN, 3, 2, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_rows *none = fthost_examples(trainer, FTHOST_EVAL, 0, FTHOST_ALL, FTHOST_OR_EXIT);
    assert(some->count == 2 && same_example(some->batch[0], rows->batch[3]) && none->count == 0);

    fthost_message messages[] = {{.role = "user", .content = "Name a colour."},
                                 {.role = "assistant", .content = "Green."}};
    fthost_chat chat = {.messages = messages, .message_count = 2};
    FTHOST_SCOPED fthost_row *row = fthost_encode_chat(trainer, &chat, FTHOST_OR_EXIT);
    assert(same_example(row->example, rows->batch[0]));
    messages[1].role = "narrator";
    BAD_ARGUMENT(fthost_encode_chat(trainer, &chat, &error), "narrator");
    assert(error->index == 1);
}

static void tools_reach_the_prompt(fthost_trainer *trainer) {
    FTHOST_SCOPED fthost_config *config = config_for("saves/trainer");
    fthost_set_int(config, "cutoff_len", 2048);
    FTHOST_SCOPED fthost_trainer *roomy = fthost_trainer_open(config, FTHOST_OR_EXIT);
    fthost_parameter parameters[] = {{"port", "string", "Its \"name\"", true}, {.name = "day", .type = "integer"}};
    fthost_tool tools[] = {
        {.name = "tide", .description = "The height", .parameters = parameters, .parameter_count = 2},
        {.name = "moon", .schema = {"{\"properties\": {\"phase\": {\"type\": \"string\", \"enum\": [\"gibbous\"]}}}"}},
    };
    fthost_message messages[] = {
        {.role = "user", .content = "When?"},
        {.role = "assistant", .tool_calls = &(fthost_tool_call){"tide", "{\"port\": \"Brest\"}"}, .tool_call_count = 1},
        {.role = "tool", .content = "4.2 m"},
    };
    FTHOST_SCOPED fthost_row *row = fthost_encode_chat(roomy, &(fthost_chat){messages, 3, tools, 2}, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_text *text = fthost_decode(trainer, row->example.tokens, FTHOST_OR_EXIT);
    const char *parts[] = {"The height", "port (string, required): Its \"name\"", "day (integer)", "gibbous", "Brest",
                           "4.2 m"};
    for (size_t at = 0; at < COUNT(parts); at++) assert(strstr(text->chars, parts[at]));
}

static fthost_completions *sample(fthost_trainer *trainer, fthost_tokens prompt, fthost_sampling options) {
    options.max_new_tokens = 12;
    return fthost_sample(trainer, &prompt, 1, &options, FTHOST_OR_EXIT);
}

static bool gives(fthost_trainer *trainer, fthost_tokens prompt, fthost_sampling options, fthost_tokens wanted) {
    FTHOST_SCOPED fthost_completions *found = sample(trainer, prompt, options);
    return same_tokens(found->items[0].tokens, wanted);
}

static void samples_follow_their_options(fthost_trainer *trainer) {
    fthost_tokens prompt = tokens_of(fact("greedy", "prompt_ids")), greedy = tokens_of(fact("greedy", "new_ids"));
    assert(gives(trainer, prompt, (fthost_sampling){.greedy = true}, greedy));
    assert(gives(trainer, prompt, (fthost_sampling){.top_k = 1}, greedy));
    assert(gives(trainer, prompt, (fthost_sampling){.top_p = 1e-6}, greedy));
    assert(gives(trainer, prompt, (fthost_sampling){.temperature = 1e-4}, greedy));
    assert(!gives(trainer, prompt, (fthost_sampling){0}, greedy));
    assert(!gives(trainer, prompt, (fthost_sampling){.greedy = true, .policy = FTHOST_BASE}, greedy));

    FTHOST_SCOPED fthost_completions *drawn =
        sample(trainer, prompt, (fthost_sampling){.zero_seed = true, .no_stop = true});
    fthost_completion *first = &drawn->items[0];
    assert(first->tokens.count == 12 && SAME(first->finish_reason, "length") && fthost_exists(first->details));
    assert(gives(trainer, prompt, (fthost_sampling){.zero_seed = true, .no_stop = true}, first->tokens));
    assert(!gives(trainer, prompt, (fthost_sampling){.seed = UINT64_MAX, .no_stop = true}, first->tokens));
    FTHOST_SCOPED fthost_example *joined = fthost_example_new(prompt, first->tokens);
    FTHOST_SCOPED fthost_scores *scores = fthost_log_probs(trainer, joined, 1, NULL, FTHOST_OR_EXIT);
    for (size_t at = 0; at < 12; at++)
        NEAR(first->log_probs.values[at], scores->items[0].values[prompt.count + at], 1e-4);

    fthost_sampling options = {.greedy = true, .stop_ids = {greedy.ids + 2, 1}};
    FTHOST_SCOPED fthost_completions *cut =
        fthost_sample(trainer, (fthost_tokens[]){prompt, prompt}, 2, &options, NULL);
    FTHOST_SCOPED fthost_text *before = fthost_decode(trainer, (fthost_tokens){greedy.ids, 2}, FTHOST_OR_EXIT);
    assert(cut->count == 2 && same_tokens(cut->items[1].tokens, (fthost_tokens){greedy.ids, 3}));
    assert(SAME(cut->items[1].finish_reason, "stop") && SAME(cut->items[1].text.chars, before->chars));
    options = (fthost_sampling){.greedy = true, .stop_texts = &before->chars, .stop_text_count = 1};
    assert(gives(trainer, prompt, options, (fthost_tokens){greedy.ids, 2}));
}

static void bad_arguments_are_refused(fthost_trainer *trainer) {
    fthost_tokens prompt = batch[0].tokens, unknown = {(uint32_t[]){1, 320}, 2};
    fthost_example wrong[] = {batch[0], {unknown, {(float[]){0, 1}, 2}}};
    BAD_ARGUMENT(fthost_log_probs(trainer, wrong, 2, NULL, &error), "320");
    assert(error->index == 1);
    BAD_ARGUMENT(fthost_forward_backward(trainer, NULL, 0, NULL, &error), "empty");
    BAD_ARGUMENT(fthost_forward_backward(trainer, batch, 1, &(fthost_scoring){.policy = FTHOST_BASE}, &error),
                 "policy");
    BAD_ARGUMENT(fthost_log_probs(trainer, batch, 1, &(fthost_scoring){.temperature = NAN}, &error), "temperature");
    BAD_ARGUMENT(fthost_sample(trainer, &prompt, 1, &(fthost_sampling){.top_p = INFINITY}, &error), "top_p");
    BAD_ARGUMENT(fthost_decode(trainer, unknown, &error), "320");
    BAD_ARGUMENT(fthost_log(trainer, &(fthost_figure){"reward", NAN}, 1, &error), "reward");
    BAD_ARGUMENT(fthost_optim_step(trainer, NULL, NULL, &error), "learning_rate");
    BAD_ARGUMENT(fthost_optim_step(trainer, &(fthost_adamw){.beta1 = 2}, NULL, &error), "beta1");
    BAD_ARGUMENT(fthost_optim_step(trainer, &(fthost_adamw){.beta2 = 2}, NULL, &error), "beta2");
    BAD_ARGUMENT(fthost_optim_step(trainer, &(fthost_adamw){.epsilon = -1}, NULL, &error), "epsilon");
    BAD_ARGUMENT(fthost_optim_step(trainer, &(fthost_adamw){.weight_decay = -1}, NULL, &error), "weight-decay");
    BAD_ARGUMENT(fthost_optim_step(trainer, &(fthost_adamw){.max_grad_norm = -1}, NULL, &error), "max-grad-norm");
    BAD_ARGUMENT(fthost_save(trainer, NULL, &error), "NULL");
    const char *broken[] = {"\x80", "caf\xC3", "\xC3(", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80"};
    for (size_t at = 0; at < COUNT(broken); at++) BAD_ARGUMENT(fthost_encode(trainer, broken[at], &error), "UTF-8");
    fthost_sampling options = {.stop_texts = broken, .stop_text_count = 1};
    BAD_ARGUMENT(fthost_sample(trainer, &prompt, 1, &options, &error), "UTF-8");
}

static void signed_weights_train_dpo(fthost_trainer *trainer) {
    double loss = 0, beta = fthost_number(fact("dpo", "beta")), norm;
    for (fthost_value item = fthost_at(fact("dpo", "pairs"), 0); fthost_exists(item); item = fthost_next(item)) {
        fthost_example pair[] = {example_of(fthost_get(item, "chosen")), example_of(fthost_get(item, "rejected"))};
        fthost_scoring without_adapter = {.policy = FTHOST_BASE};
        FTHOST_SCOPED fthost_scores *now = fthost_log_probs(trainer, pair, 2, NULL, FTHOST_OR_EXIT);
        FTHOST_SCOPED fthost_scores *base = fthost_log_probs(trainer, pair, 2, &without_adapter, FTHOST_OR_EXIT);
        double lead = beta * (sum(now->items[0]) - sum(now->items[1]) - sum(base->items[0]) + sum(base->items[1]));
        loss += log1p(exp(-lead)) / 2;
        for (size_t side = 0; side < 2; side++) {
            float slope = (float)((side ? -beta : beta) / (1 + exp(lead)) / 2);
            for (size_t at = 0; at < pair[side].weights.count; at++) pair[side].weights.values[at] *= slope;
        }
        fthost_free(fthost_forward_backward(trainer, pair, 2, NULL, FTHOST_OR_EXIT));
    }
    fthost_optim_step(trainer, &(fthost_adamw){0}, &norm, FTHOST_OR_EXIT);
    NEAR(loss, fthost_number(fact("dpo", "loss")), 1e-5);
    NEAR(norm / fthost_number(fact("dpo", "grad_norm")), 1, 1e-4);
}

static void reset(fthost_trainer *trainer) {
    FTHOST_SCOPED fthost_config *config = config_for("saves/trainer");
    fthost_reset(trainer, config, FTHOST_OR_EXIT);
}

static void steps_match_the_reference(fthost_trainer *trainer) {
    reset(trainer);
    double initial = fthost_number(fact("lora", "loss")), norm;
    NEAR(batch_loss(trainer, NULL), initial, 1e-5);
    assert(fabs(batch_loss(trainer, &(fthost_scoring){.temperature = 2}) - initial) > 0.01);
    add_gradient(trainer);
    fthost_discard_gradient(trainer, FTHOST_OR_EXIT);
    for (size_t step = 0; step < 5; step++) {
        fthost_value wanted = fthost_at(fact("adamw", "steps"), step);
        NEAR(batch_loss(trainer, NULL), number(wanted, "loss"), 5e-4);
        add_gradient(trainer);
        fthost_optim_step(trainer, &(fthost_adamw){.learning_rate = 0.01, .weight_decay = 0.01}, &norm, FTHOST_OR_EXIT);
        NEAR(norm / number(wanted, "grad_norm"), 1, 5e-4);
    }
    NEAR(batch_loss(trainer, &(fthost_scoring){.policy = FTHOST_INITIAL}), initial, 1e-5);
    fthost_log(trainer, (fthost_figure[]){{"loss", 1.5}, {"reward", -0.25}}, 2, FTHOST_OR_EXIT);
    assert(number(read_json("saves/trainer/trainer_log.jsonl"), "reward") == -0.25);
    fthost_save(trainer, "saves/adapter", FTHOST_OR_EXIT);
}

/// The loss after one more step from the saved state.
static double resumed(fthost_trainer *trainer, fthost_adamw settings) {
    fthost_load(trainer, "saves/adapter", FTHOST_OR_EXIT);
    add_gradient(trainer);
    settings.learning_rate = 0.01;
    fthost_optim_step(trainer, &settings, NULL, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_trainer_info *info = fthost_info(trainer, FTHOST_OR_EXIT);
    assert(info->step == 6);
    return batch_loss(trainer, NULL);
}

static void optimizer_flags_say_zero_and_none(fthost_trainer *trainer) {
    const fthost_adamw alike[][2] = {
        {{.zero_beta1 = true}, {.beta1 = 1e-30}},
        {{.zero_beta2 = true}, {.beta2 = 1e-30}},
        {{.no_clipping = true}, {.max_grad_norm = 1e30}},
    };
    double usual = resumed(trainer, (fthost_adamw){0});
    for (size_t at = 0; at < COUNT(alike); at++) {
        double loss = resumed(trainer, alike[at][0]);
        assert(loss != usual && loss == resumed(trainer, alike[at][1]));
    }
}

static void ranking_rows_hold_both_replies(fthost_trainer *trainer) {
    write_file("saves/pairs.json", "[{\"ask\": \"Name a colour.\", \"good\": \"Green.\", \"bad\": \"Seven.\"}]");
    write_file("saves/dataset_info.json",
               "{\"pairs\": {\"file_name\": \"pairs.json\", \"ranking\": true, \"columns\":"
               "{\"prompt\": \"ask\", \"chosen\": \"good\", \"rejected\": \"bad\"}}}");
    FTHOST_SCOPED fthost_config *config = config_for("saves/trainer");
    fthost_set_text(config, "dataset_dir", "saves");
    fthost_set_text(config, "dataset", "pairs");
    fthost_reset(trainer, config, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_rows *rows = fthost_examples(trainer, FTHOST_TRAIN, 0, 1, FTHOST_OR_EXIT);
    fthost_message messages[] = {{.role = "user", .content = "Name a colour."},
                                 {.role = "assistant", .content = "Seven."}};
    fthost_chat chat = {.messages = messages, .message_count = 2};
    FTHOST_SCOPED fthost_row *rejected = fthost_encode_chat(trainer, &chat, FTHOST_OR_EXIT);
    assert(rows->items[0].rejected && same_example(*rows->items[0].rejected, rejected->example));

    char long_reply[2000] = {0};
    messages[1].content = memset(long_reply, '~', sizeof long_reply - 1);
    FTHOST_SCOPED fthost_row *cut = fthost_encode_chat(trainer, &chat, FTHOST_OR_EXIT);
    assert(cut->truncated && cut->example.tokens.count <= 256);
}

static double pending_norm(fthost_trainer *trainer) {
    double norm;
    fthost_optim_step(trainer, &(fthost_adamw){0}, &norm, FTHOST_OR_EXIT);
    return norm;
}

static double last_log_prob(fthost_trainer *trainer, fthost_tokens prompt, uint32_t id) {
    FTHOST_SCOPED fthost_example *example = fthost_example_new(prompt, (fthost_tokens){&id, 1});
    fthost_scoring warm = {.temperature = 2};
    FTHOST_SCOPED fthost_scores *scores = fthost_log_probs(trainer, example, 1, &warm, FTHOST_OR_EXIT);
    return scores->items[0].values[prompt.count];
}

static void the_top_k_agrees_with_log_probs(fthost_trainer *trainer) {
    reset(trainer);
    fthost_tokens sequences[] = {batch[1].tokens, batch[0].tokens};
    fthost_token_scoring options = {.top_k = 3, .temperature = 2};
    FTHOST_SCOPED fthost_predictions *all = fthost_score_tokens(trainer, sequences, 2, &options, FTHOST_OR_EXIT);
    const fthost_token_scores *scores = &all->items[1];
    assert(all->count == 2 && scores->top_k == 3 && scores->top_tokens.count == 3 * sequences[1].count);

    fthost_tokens prompt = {sequences[1].ids, 5};
    NEAR(scores->log_probs.values[5], last_log_prob(trainer, prompt, sequences[1].ids[5]), 1e-5);
    for (size_t at = 15; at < 18; at++) {
        NEAR(scores->top_log_probs.values[at], last_log_prob(trainer, prompt, scores->top_tokens.ids[at]), 1e-5);
    }
    FTHOST_SCOPED fthost_completions *greedy = sample(trainer, prompt, (fthost_sampling){.greedy = true});
    assert(greedy->items[0].tokens.ids[0] == scores->top_tokens.ids[15]);

    FTHOST_SCOPED fthost_predictions *no_top = fthost_score_tokens(trainer, sequences, 1, NULL, FTHOST_OR_EXIT);
    BAD_ARGUMENT(fthost_soft_example_new(batch[1], &no_top->items[0], &error), "top_k");
    BAD_ARGUMENT(fthost_soft_example_new(batch[1], scores, &error), "the teacher scored");
    options.policy = "\xFF";
    BAD_ARGUMENT(fthost_score_tokens(trainer, sequences, 1, &options, &error), "UTF-8");
}

static void soft_targets_match_the_reference(fthost_trainer *trainer) {
    // Each token is its own target, so the loss is plain cross-entropy.
    fthost_soft_example soft[3];
    for (size_t row = 0; row < 3; row++) {
        soft[row] = (fthost_soft_example){batch[row].tokens, 1, batch[row].tokens, batch[row].weights};
    }
    double loss;
    fthost_soft_cross_entropy(trainer, soft, 3, &loss, FTHOST_OR_EXIT);
    NEAR(loss, fthost_number(fact("lora", "loss")), 1e-5);
    NEAR(pending_norm(trainer), fthost_number(fact("lora", "grad_norm")), 1e-4);
    BAD_ARGUMENT(fthost_soft_cross_entropy(trainer, soft, 0, NULL, &error), "more than 0");
}

static void a_teacher_gives_a_student_its_targets(fthost_trainer *trainer) {
    fthost_token_scoring top = {.top_k = 4, .policy = "base"};
    FTHOST_SCOPED fthost_predictions *all = fthost_score_tokens(trainer, &batch[0].tokens, 1, &top, FTHOST_OR_EXIT);
    fthost_floats teacher = all->items[0].top_log_probs;
    FTHOST_SCOPED fthost_soft_example *soft = fthost_soft_example_new(batch[0], &all->items[0], FTHOST_OR_EXIT);
    for (size_t at = 0; at < batch[0].weights.count; at++) {
        NEAR(sum((fthost_floats){soft->weights.values + 4 * at, 4}), batch[0].weights.values[at], 1e-6);
    }
    size_t last = teacher.count - 1;
    double odds = exp(teacher.values[last] - teacher.values[last - 1]);
    NEAR(soft->weights.values[last] / soft->weights.values[last - 1], odds, 1e-5);

    fthost_target_scoring everywhere = {.all_positions = true, .policy = "base"};
    FTHOST_SCOPED fthost_scores *scores = fthost_score_targets(trainer, soft, 1, &everywhere, FTHOST_OR_EXIT);
    assert(scores->items[0].count == teacher.count);
    for (size_t at = 0; at < teacher.count; at++) NEAR(scores->items[0].values[at], teacher.values[at], 1e-5);
}

static void read_pairs(fthost_pair pairs[2]) {
    for (size_t at = 0; at < 2; at++) {
        fthost_value pair = fthost_at(fact("dpo", "pairs"), at);
        pairs[at] = (fthost_pair){example_of(fthost_get(pair, "chosen")), example_of(fthost_get(pair, "rejected"))};
    }
}

/// The DPO loss of the reference's pairs. It adds no gradient.
static double dpo_loss(fthost_trainer *trainer, fthost_dpo_options options) {
    fthost_pair pairs[2];
    read_pairs(pairs);
    options.forward_only = true;
    FTHOST_SCOPED fthost_loss_report *report = fthost_dpo(trainer, pairs, 2, &options, FTHOST_OR_EXIT);
    return report->loss;
}

static void the_hosts_dpo_matches_the_reference(fthost_trainer *trainer) {
    fthost_pair pairs[2];
    read_pairs(pairs);
    double loss = fthost_number(fact("dpo", "loss"));
    fthost_dpo_options options = {.reference = "base"};
    FTHOST_SCOPED fthost_loss_report *report = fthost_dpo(trainer, pairs, 2, &options, FTHOST_OR_EXIT);
    NEAR(report->loss, loss, 1e-5);
    NEAR(pending_norm(trainer), fthost_number(fact("dpo", "grad_norm")), 1e-4);
    assert(report->scores.count == 4 && number(report->metrics, "rewards/accuracies") == 0);
    fthost_value second_pair = fthost_at(fact("dpo", "policy_log_probs"), 1);
    NEAR(sum(report->scores.items[2]), fthost_number(fthost_at(second_pair, 0)), 1e-3);

    double given[4];
    for (size_t at = 0; at < 4; at++) {
        given[at] = fthost_number(fthost_at(fthost_at(fact("dpo", "reference_log_probs"), at / 2), at % 2));
    }
    NEAR(dpo_loss(trainer, (fthost_dpo_options){.reference_log_probs = given, .sum_loss = true}), 2 * loss, 1e-4);
    // Against the policy itself every margin is zero, which gives each loss a known value.
    NEAR(dpo_loss(trainer, (fthost_dpo_options){.pref_loss = "ipo", .pref_beta = 0.25}), 4, 1e-4);
    options = (fthost_dpo_options){.pref_loss = "simpo", .pref_beta = 1e-9, .simpo_gamma = 2};
    NEAR(dpo_loss(trainer, options), log1p(exp(2)), 1e-4);
    options.zero_simpo_gamma = true;
    NEAR(dpo_loss(trainer, options), log(2), 1e-4);
    assert(dpo_loss(trainer, (fthost_dpo_options){.pref_ftx = 1}) > log(2) + 1);
    assert(dpo_loss(trainer, (fthost_dpo_options){.reference = "base", .dpo_label_smoothing = 0.4}) < loss - 0.1);
    assert(pending_norm(trainer) == 0);
}

static void the_hosts_policy_gradient_clips_each_side(fthost_trainer *trainer) {
    fthost_tokens prompt = tokens_of(fact("greedy", "prompt_ids"));
    FTHOST_SCOPED fthost_completions *drawn = sample(trainer, prompt, (fthost_sampling){.seed = 1, .no_stop = true});
    FTHOST_SCOPED fthost_example *joined = fthost_example_new(prompt, drawn->items[0].tokens);
    fthost_free(fthost_forward_backward(trainer, joined, 1, NULL, FTHOST_OR_EXIT));
    double norm = pending_norm(trainer) / 12;

    const struct {
        fthost_policy_gradient_options options;
        double ratio, advantage, loss, slope;
    } cases[] = {
        {{.sum_loss = true}, 1, 2, -24, 24},
        {{.clip_high = 0.3}, 2, 1, -1.3, 0},
        {{.clip_low = 0.1}, 0.5, -1, 0.9, 0},
        {{.clip = 1.5}, 2, 1, -2, 2},
        {{.zero_clip = true}, 2, 1, -1, 0},
    };
    for (size_t at = 0; at < COUNT(cases); at++) {
        FTHOST_SCOPED fthost_rollout *rollout = fthost_rollout_new(prompt, &drawn->items[0], cases[at].advantage);
        fthost_floats old = rollout->old_log_probs;
        for (size_t token = 0; token < old.count; token++) old.values[token] -= (float)log(cases[at].ratio);
        FTHOST_SCOPED fthost_loss_report *report =
            fthost_policy_gradient(trainer, rollout, 1, &cases[at].options, FTHOST_OR_EXIT);
        NEAR(report->loss, cases[at].loss, 1e-3);
        NEAR(number(report->metrics, "mean_ratio"), cases[at].ratio, 1e-3);
        NEAR(pending_norm(trainer) / norm, cases[at].slope, 1e-3);
    }
}

/// A number that depends on the policy's scores and on what it samples.
static double behaviour(fthost_trainer *trainer, const char *policy) {
    fthost_sampling options = {.max_new_tokens = 4, .seed = 1};
    FTHOST_SCOPED fthost_scores *scores = fthost_log_probs_under(trainer, policy, batch, 1, NULL, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_completions *drawn =
        fthost_sample_under(trainer, policy, &batch[0].tokens, 1, &options, FTHOST_OR_EXIT);
    return sum(scores->items[0]) + sum(drawn->items[0].log_probs);
}

static void train(fthost_trainer *trainer) {
    add_gradient(trainer);
    fthost_optim_step(trainer, &(fthost_adamw){.learning_rate = 0.01}, NULL, FTHOST_OR_EXIT);
}

static void a_snapshot_stays_frozen(fthost_trainer *trainer) {
    train(trainer);
    fthost_snapshot(trainer, "old", FTHOST_OR_EXIT);
    double before = behaviour(trainer, NULL);
    NEAR(dpo_loss(trainer, (fthost_dpo_options){.reference = "old"}), log(2), 1e-5);
    train(trainer);
    assert(behaviour(trainer, "old") == before && behaviour(trainer, NULL) != before);
    fthost_scoring base = {.policy = FTHOST_BASE};
    BAD_ARGUMENT(fthost_log_probs_under(trainer, "old", batch, 1, &base, &error), "twice");
    fthost_drop_snapshot(trainer, "old", FTHOST_OR_EXIT);
    BAD_ARGUMENT(fthost_log_probs_under(trainer, "old", batch, 1, NULL, &error), "old");
}

static void the_log_takes_texts(fthost_trainer *trainer) {
    reset(trainer);
    const char *answers[] = {"hi\n", "你好"};
    fthost_note notes[] = {{.name = "prompt", .text = "Say \"hi\"."},
                           {.name = "answers", .texts = answers, .text_count = 2},
                           {.name = "word", .text = "inf"}};
    fthost_log_with_notes(trainer, &(fthost_figure){"reward", 0.5}, 1, notes, 3, FTHOST_OR_EXIT);
    fthost_value entry = read_json("saves/trainer/trainer_log.jsonl");
    assert(number(entry, "reward") == 0.5 && says(fthost_get(entry, "prompt"), notes[0].text));
    assert(says(fthost_get(entry, "word"), "inf"));
    for (size_t at = 0; at < 2; at++) assert(says(fthost_at(fthost_get(entry, "answers"), at), answers[at]));
}

/// Writes `rows` as a dataset, and returns a config of `stage` for it.
static fthost_config *stage_config(const char *stage, const char *rows) {
    write_file("saves/rows.json", rows);
    fthost_config *config = config_for("saves/stage");
    fthost_set_default(config, "adapter_name_or_path");
    fthost_set_text(config, "stage", stage);
    fthost_set_text(config, "dataset_dir", "saves");
    fthost_set_text(config, "dataset", "rows.json");
    return config;
}

static void kto_rows_have_labels(void) {
    FTHOST_SCOPED fthost_config *config =
        stage_config("kto",
                     "[{\"prompt\": \"Name a colour.\", \"completion\": \"Green.\", \"label\": true},"
                     " {\"prompt\": \"Name a colour.\", \"completion\": \"Seven.\", \"label\": false}]");
    FTHOST_SCOPED fthost_trainer *trainer = fthost_trainer_open(config, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_rows *rows = fthost_examples(trainer, FTHOST_TRAIN, 0, FTHOST_ALL, FTHOST_OR_EXIT);
    assert(rows->count == 2 && fthost_label(&rows->items[0]) == 1 && fthost_label(&rows->items[1]) == 0);
}

static void a_trained_reward_model_scores_replies(void) {
    FTHOST_SCOPED fthost_config *config =
        stage_config("rm", "[{\"prompt\": \"Name a colour.\", \"chosen\": \"Green.\", \"rejected\": \"Seven.\"}]");
    FTHOST_SCOPED fthost_config *evaluated = fthost_config_copy(config);
    fthost_set_text(evaluated, "eval_dataset", "rows.json");
    fthost_set_bool(evaluated, "do_eval", true);
    FTHOST_SCOPED fthost_report *report = fthost_run_exp(evaluated, FTHOST_OR_EXIT);
    assert(fthost_metric(report, "eval_accuracy") == 1 && isnan(fthost_metric(report, "absent")));

    fthost_set_text(config, "adapter_name_or_path", "saves/stage");
    fthost_set_bool(config, "do_train", false);
    FTHOST_SCOPED fthost_trainer *judge = fthost_trainer_open(config, FTHOST_OR_EXIT);
    FTHOST_SCOPED fthost_rows *rows = fthost_examples(judge, FTHOST_TRAIN, 0, 1, FTHOST_OR_EXIT);
    fthost_tokens replies[] = {rows->items[0].example.tokens, rows->items[0].rejected->tokens};
    FTHOST_SCOPED fthost_floats *rewards = fthost_rewards(judge, NULL, replies, 2, FTHOST_OR_EXIT);
    assert(rewards->count == 2 && fthost_label(&rows->items[0]) == -1);
    NEAR(log1p(exp(rewards->values[1] - rewards->values[0])), report->eval_loss, 1e-5);
}

static void freed_results_leave_nothing(fthost_trainer *trainer) {
    size_t pages = 0;
    for (int round = 0; round < 20000; round++) {
        if (round == 100) pages = __builtin_wasm_memory_size(0);
        FTHOST_SCOPED fthost_config *config = fthost_config_new("model");
        fthost_free(fthost_config_copy(config));
        fthost_free(fthost_info(trainer, FTHOST_OR_EXIT));
        BAD_ARGUMENT(fthost_log(trainer, &(fthost_figure){"reward", NAN}, 1, &error), "reward");
        BAD_ARGUMENT(fthost_sample(trainer, NULL, 0, NULL, &error), "empty");
        BAD_ARGUMENT(fthost_encode(trainer, "\xFF", &error), "UTF-8");
        BAD_ARGUMENT(fthost_dpo(trainer, NULL, 0, &(fthost_dpo_options){.reference = "\xFF"}, &error), "UTF-8");
        fthost_soft_example no_targets = {batch[0].tokens, 0, batch[0].tokens, batch[0].weights};
        BAD_ARGUMENT(fthost_soft_cross_entropy(trainer, &no_targets, 1, NULL, &error), "targets");
    }
    assert(__builtin_wasm_memory_size(0) == pages);
}

static void a_closed_trainer_is_an_error(void) {
    FTHOST_SCOPED fthost_trainer *trainer = open_trainer();
    fthost_trainer_close(trainer);
    fthost_trainer_close(trainer);
    assert(held() == 0);
    CLOSED(fthost_info(trainer, &error));
    CLOSED(fthost_reset(trainer, NULL, &error));
    CLOSED(fthost_encode(trainer, "", &error));
    CLOSED(fthost_decode(trainer, batch[0].tokens, &error));
    CLOSED(fthost_examples(trainer, FTHOST_TRAIN, 0, 1, &error));
    CLOSED(fthost_log_probs(trainer, batch, 1, NULL, &error));
    CLOSED(fthost_optim_step(trainer, &(fthost_adamw){0}, NULL, &error));
    CLOSED(fthost_discard_gradient(trainer, &error));
    CLOSED(fthost_sample(trainer, &batch[0].tokens, 1, NULL, &error));
    CLOSED(fthost_score_tokens(trainer, &batch[0].tokens, 1, NULL, &error));
    CLOSED(fthost_score_targets(trainer, NULL, 0, NULL, &error));
    CLOSED(fthost_dpo(trainer, NULL, 0, NULL, &error));
    CLOSED(fthost_policy_gradient(trainer, NULL, 0, NULL, &error));
    CLOSED(fthost_rewards(trainer, NULL, &batch[0].tokens, 1, &error));
    CLOSED(fthost_snapshot(trainer, "old", &error));
}

int main(int argc, char **argv) {
    const char *ending = argc > 1 ? argv[1] : "";
    if (SAME(ending, "raise")) fthost_config_from_file("told to fail", FTHOST_OR_EXIT);
    if (SAME(ending, "exit")) exit(7);
    assert(!SAME(ending, "assert"));

    expected = read_json("expected.json");
    fthost_value rows = read_json("batch.json");
    for (size_t at = 0; at < COUNT(batch); at++) batch[at] = example_of(fthost_at(rows, at));

    values_are_read();
    runs_match_the_reference();
    setters_override_any_file();
    bad_configs_are_refused();
    runs_are_watched_stopped_and_closed();
    {
        FTHOST_SCOPED fthost_trainer *trainer = open_trainer();
        texts_and_rows_are_encoded(trainer);
        tools_reach_the_prompt(trainer);
        samples_follow_their_options(trainer);
        bad_arguments_are_refused(trainer);
        signed_weights_train_dpo(trainer);
        steps_match_the_reference(trainer);
        optimizer_flags_say_zero_and_none(trainer);
        ranking_rows_hold_both_replies(trainer);
        the_top_k_agrees_with_log_probs(trainer);
        soft_targets_match_the_reference(trainer);
        a_teacher_gives_a_student_its_targets(trainer);
        the_hosts_dpo_matches_the_reference(trainer);
        the_hosts_policy_gradient_clips_each_side(trainer);
        a_snapshot_stays_frozen(trainer);
        the_log_takes_texts(trainer);
        freed_results_leave_nothing(trainer);
    }
    assert(held() == 0);
    a_closed_trainer_is_an_error();
    kto_rows_have_labels();
    a_trained_reward_model_scores_replies();
    puts("ok");
}
