// Write fthost experiments in C or C++. Compile the .c files beside this one with yours for wasm32-wasi,
// with process.c first.
//
// Memory: every pointer that a function returns is yours, with all that it leads to, until `fthost_free`.
// Arguments are only borrowed. Texts are UTF-8.
//
// Errors: a function that can fail takes `error` last. On failure it returns NULL or false, and stores a new error
// there. Pass `FTHOST_OR_EXIT` instead to have the error printed, and the experiment ended with code 1.
//
// Options: a field that is zero takes its default, and so do all if the pointer to them is NULL.
#ifndef FTHOST_H
#define FTHOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Memory

/// Frees whatever a function here returned, and closes it first if it is a run or a trainer. NULL is harmless.
void fthost_free(const void *owned);

/// Put before the declaration of a pointer, frees it when its scope ends.
#define FTHOST_SCOPED __attribute__((cleanup(fthost_free_variable)))
void fthost_free_variable(void *variable);

// Values

/// A place in some details, valid as long as they are. Looking into a missing value gives a missing value.
typedef struct {
    const char *json;
} fthost_value;

/// False for a missing value, and for null.
bool fthost_exists(fthost_value value);
fthost_value fthost_get(fthost_value object, const char *key);
size_t fthost_length(fthost_value list);
/// It walks the list. To visit every item, go on from the first with `fthost_next`.
fthost_value fthost_at(fthost_value list, size_t index);
fthost_value fthost_next(fthost_value item);
/// NaN if it is not a number.
double fthost_number(fthost_value value);
bool fthost_is_true(fthost_value value);
/// A copy to free, or NULL if it is not a text.
const char *fthost_string(fthost_value value);

// Errors

typedef enum {
    /// A config, dataset, model or argument is wrong.
    FTHOST_INVALID,
    /// The work does not fit in what is left of the budget.
    FTHOST_OVER_BUDGET,
    /// The experiment was not granted this path, model or device.
    FTHOST_DENIED,
    /// Ended from outside.
    FTHOST_CANCELLED,
    /// Anything else.
    FTHOST_FAILED,
} fthost_error_kind;

/// Why a call failed. The next call starts clean.
typedef struct {
    fthost_error_kind kind;
    /// Where, what was found, and what to do.
    const char *message;
    /// A stable word, such as `diverged`, `disk-full` or `worker-lost`.
    const char *reason;
    /// Which item of a list is wrong, or -1.
    int index;
    /// For `FTHOST_OVER_BUDGET`: what the leanest plan needs, what is left, and changes that would make it fit.
    uint64_t needed_bytes, available_bytes;
    const char *advice;
    fthost_value details;
} fthost_error;

/// In place of `error`, makes a failure print its message with this line's place, and exit with code 1.
/// NULL does the same without the place.
#define FTHOST_OR_EXIT fthost_or_exit_at(__FILE__, __LINE__)
fthost_error **fthost_or_exit_at(const char *file, int line);

// Configs

/// LLaMA-Factory's keys and their values. The host judges them when they are used.
typedef struct fthost_config fthost_config;

/// LoRA training of a model, named as on the hub or by its folder.
fthost_config *fthost_config_new(const char *model_name_or_path);
/// Reads a YAML or JSON file.
fthost_config *fthost_config_from_file(const char *path, fthost_error **error);
fthost_config *fthost_config_copy(const fthost_config *config);

/// Each replaces the key's value, whether it came from the file or from an earlier call.
void fthost_set_text(fthost_config *config, const char *key, const char *value);
void fthost_set_int(fthost_config *config, const char *key, int64_t value);
void fthost_set_number(fthost_config *config, const char *key, double value);
void fthost_set_bool(fthost_config *config, const char *key, bool value);
void fthost_set_default(fthost_config *config, const char *key);

// The budget

typedef struct {
    uint64_t limit_bytes;
    /// Held now by open runs and trainers, on the fullest device.
    uint64_t held_bytes;
    /// The most that was held at once.
    uint64_t peak_bytes;
    /// The same for each of `devices`.
    fthost_value details;
} fthost_usage;

fthost_usage *fthost_budget(void);

// Whole runs

typedef struct {
    uint64_t steps;
    /// NaN if the run has none.
    double train_loss, eval_loss;
    /// The peak that was planned, and the peak that the system measured.
    uint64_t planned_bytes, peak_bytes;
    const char *output_dir;
    /// All that `fthost train --json` prints.
    fthost_value details;
} fthost_report;

typedef struct {
    bool fits;
    uint64_t planned_bytes;
    /// All that `fthost plan --json` prints.
    fthost_value details;
} fthost_memory_plan;

typedef struct {
    uint64_t step;
    /// An entry has one of these, and the other is NaN.
    double loss, eval_loss;
    fthost_value details;
} fthost_log_entry;

/// Trains to the end. On return, nothing of the run is left on any device.
fthost_report *fthost_run_exp(const fthost_config *config, fthost_error **error);
/// Returns a metric of the run's result, such as `eval_accuracy` or `predict_rouge-l`, or NaN if it has no such metric.
double fthost_metric(const fthost_report *report, const char *name);
/// Says what `fthost_run_exp` would need, without reading weights.
fthost_memory_plan *fthost_plan(const fthost_config *config, fthost_error **error);

/// A run that proceeds while the experiment watches.
typedef struct fthost_run fthost_run;

/// Takes the leanest plan, to leave room for other runs, unless the config has a `memory_budget`.
fthost_run *fthost_run_start(const fthost_config *config, fthost_error **error);
/// Waits for the next entry. NULL, with no error, once the run has ended.
fthost_log_entry *fthost_run_next_log(fthost_run *run, fthost_error **error);
/// Asks the run to save and end after its current step.
bool fthost_run_stop(fthost_run *run, fthost_error **error);
/// Waits for the end, with the same guarantee as `fthost_run_exp`.
fthost_report *fthost_run_wait(fthost_run *run, fthost_error **error);
/// Cancels it if it has not ended. Closing again is harmless, and any other use but `fthost_free` is an error.
void fthost_run_close(fthost_run *run);
/// Waits until one of `runs` has a log entry or has ended, and returns its index. -1 if there are none, or on failure.
int fthost_wait_any(fthost_run *const *runs, size_t count, fthost_error **error);

// Examples

typedef struct {
    const uint32_t *ids;
    size_t count;
} fthost_tokens;

typedef struct {
    float *values;
    size_t count;
} fthost_floats;

/// A text that a model wrote. It ends with a zero byte, which `size` does not count, and may hold others.
typedef struct {
    const char *chars;
    size_t size;
} fthost_text;

/// Each weight weighs the log-probability of its token, given the tokens before it. The first is zero.
typedef struct {
    fthost_tokens tokens;
    fthost_floats weights;
} fthost_example;

/// Joins the two. The prompt's tokens weigh zero, and the completion's one.
fthost_example *fthost_example_new(fthost_tokens prompt, fthost_tokens completion);

/// An example that the host encoded: trained tokens weigh one, the others zero.
typedef struct {
    fthost_example example;
    bool truncated;
    /// A dataset row's own.
    fthost_value columns;
    /// For a `ranking` dataset, the reply that was not chosen. Otherwise NULL.
    fthost_example *rejected;
    fthost_value details;
} fthost_row;

typedef struct {
    fthost_row *items;
    size_t count;
    /// The rows' examples side by side, to pass as a batch.
    fthost_example *batch;
} fthost_rows;

/// For a row of a dataset for KTO, returns 1 if its reply is desirable and 0 if it is not. For any other row, -1.
int fthost_label(const fthost_row *row);

// Chats

typedef struct {
    const char *name;
    /// The JSON object that the model is to write, like OpenAI's `arguments`.
    const char *arguments;
} fthost_tool_call;

typedef struct {
    /// `system`, `user`, `assistant` or `tool`.
    const char *role;
    /// It may be NULL in a message with tool calls.
    const char *content;
    const fthost_tool_call *tool_calls;
    size_t tool_call_count;
} fthost_message;

typedef struct {
    const char *name;
    /// A type of JSON Schema, such as `string` or `integer`.
    const char *type;
    const char *description;
    bool required;
} fthost_parameter;

typedef struct {
    const char *name;
    const char *description;
    const fthost_parameter *parameters;
    size_t parameter_count;
    /// A whole JSON Schema to use instead, for parameters that nest.
    fthost_value schema;
} fthost_tool;

typedef struct {
    const fthost_message *messages;
    size_t message_count;
    const fthost_tool *tools;
    size_t tool_count;
} fthost_chat;

// The steps of training

typedef struct {
    uint64_t step;
    size_t cutoff_len, vocab_size;
    /// -1 if the model has none.
    int64_t bos_token_id;
    fthost_tokens stop_token_ids;
    uint64_t train_rows, eval_rows;
    uint64_t planned_bytes;
    /// Also the `limits` of one call, and the names of the `snapshots`.
    fthost_value details;
} fthost_trainer_info;

typedef enum { FTHOST_TRAIN, FTHOST_EVAL } fthost_split;

/// As a count of rows, all the rest.
#define FTHOST_ALL UINT32_MAX

typedef enum {
    FTHOST_CURRENT,
    /// The adapter as it was opened.
    FTHOST_INITIAL,
    /// No adapter.
    FTHOST_BASE,
} fthost_policy;

typedef struct {
    /// By default 1.
    double temperature;
    /// Only `fthost_log_probs` takes another than the current one.
    fthost_policy policy;
} fthost_scoring;

/// For each example, one log-probability per token: zero where the weight is zero.
typedef struct {
    fthost_floats *items;
    size_t count;
} fthost_scores;

typedef struct {
    /// It has no default: zero is zero.
    double learning_rate;
    /// By default 0.9, 0.999, 1e-8 and 0.
    double beta1, beta2, epsilon, weight_decay;
    /// Gradients are scaled down to this global L2 norm. By default 1.
    double max_grad_norm;
    /// What a zero above cannot say.
    bool zero_beta1, zero_beta2, no_clipping;
} fthost_adamw;

typedef struct {
    /// By default, as many as `cutoff_len` leaves room for.
    uint32_t max_new_tokens;
    /// Takes the likeliest token each time. A `temperature` of zero does not: it is the default, 1.
    bool greedy;
    double temperature;
    /// By default, neither limits the choice.
    uint32_t top_k;
    double top_p;
    /// Without a seed, each call advances the random streams. The seed 0 needs `zero_seed`.
    uint64_t seed;
    bool zero_seed;
    fthost_policy policy;
    /// Any of these replace the template's stop tokens. With `no_stop` and none of them, only the length ends it.
    fthost_tokens stop_ids;
    const char *const *stop_texts;
    size_t stop_text_count;
    bool no_stop;
} fthost_sampling;

typedef struct {
    /// With the stop token, if one ended it.
    fthost_tokens tokens;
    /// Without the stop token or text.
    fthost_text text;
    /// The model's own, before `temperature`, `top_k` and `top_p`.
    fthost_floats log_probs;
    /// `stop` or `length`. Later releases may add reasons.
    const char *finish_reason;
    fthost_value details;
} fthost_completion;

typedef struct {
    fthost_completion *items;
    size_t count;
} fthost_completions;

typedef struct {
    const char *name;
    double value;
} fthost_figure;

/// A model, its adapter and its optimizer state. A call that fails with `FTHOST_INVALID` changes nothing.
typedef struct fthost_trainer fthost_trainer;

/// Reserves memory for sequences up to `cutoff_len`; no later call takes more. The config needs no dataset.
fthost_trainer *fthost_trainer_open(const fthost_config *config, fthost_error **error);
/// Gives its memory back. Closing again is harmless, and any other use but `fthost_free` is an error.
void fthost_trainer_close(fthost_trainer *trainer);
fthost_trainer_info *fthost_info(fthost_trainer *trainer, fthost_error **error);
/// Starts again with a new adapter, seed and dataset, keeping the loaded model.
bool fthost_reset(fthost_trainer *trainer, const fthost_config *config, fthost_error **error);

/// Adds no special token, and never truncates.
fthost_tokens *fthost_encode(fthost_trainer *trainer, const char *text, fthost_error **error);
/// Spells out special tokens.
fthost_text *fthost_decode(fthost_trainer *trainer, fthost_tokens tokens, fthost_error **error);
/// Applies the template. A chat that ends with the user ends with the assistant's header, and is never truncated.
fthost_row *fthost_encode_chat(fthost_trainer *trainer, const fthost_chat *chat, fthost_error **error);
/// Rows of the config's dataset in file order. Fewer than `count` at the end.
fthost_rows *fthost_examples(fthost_trainer *trainer, fthost_split split, uint64_t start, uint32_t count,
                             fthost_error **error);

/// Dropout is off.
fthost_scores *fthost_log_probs(fthost_trainer *trainer, const fthost_example *batch, size_t count,
                                const fthost_scoring *options, fthost_error **error);
/// Scores the batch, and adds the gradient of -sum(weight * log-prob) to the pending gradient.
/// Weights may be negative, so any loss over log-probabilities can be trained by passing its negated derivative.
fthost_scores *fthost_forward_backward(fthost_trainer *trainer, const fthost_example *batch, size_t count,
                                       const fthost_scoring *options, fthost_error **error);
/// Applies and clears the pending gradient. Its norm before clipping goes to `grad_norm`, unless that is NULL.
bool fthost_optim_step(fthost_trainer *trainer, const fthost_adamw *settings, double *grad_norm, fthost_error **error);
bool fthost_discard_gradient(fthost_trainer *trainer, fthost_error **error);

/// One completion per prompt. The defaults sample the model's own distribution.
fthost_completions *fthost_sample(fthost_trainer *trainer, const fthost_tokens *prompts, size_t count,
                                  const fthost_sampling *options, fthost_error **error);

/// Adds an entry to the log, progress display and plots of `output_dir`.
bool fthost_log(fthost_trainer *trainer, const fthost_figure *figures, size_t count, fthost_error **error);
/// Writes a PEFT adapter with its optimizer state, all or nothing.
bool fthost_save(fthost_trainer *trainer, const char *dir, fthost_error **error);
bool fthost_load(fthost_trainer *trainer, const char *dir, fthost_error **error);

// Snapshots
//
// From here on a policy is given by its name: `current`, `initial`, `base` or that of a snapshot. NULL is the default.

/// Keeps a frozen copy of the adapter as it is now. It replaces a snapshot of that name.
/// Snapshots outlast `fthost_load` but not `fthost_reset`, and are not saved.
bool fthost_snapshot(fthost_trainer *trainer, const char *name, fthost_error **error);
bool fthost_drop_snapshot(fthost_trainer *trainer, const char *name, fthost_error **error);

/// These work like `fthost_log_probs` and `fthost_sample` under the named policy. Leave `options->policy` at zero.
fthost_scores *fthost_log_probs_under(fthost_trainer *trainer, const char *policy, const fthost_example *batch,
                                      size_t count, const fthost_scoring *options, fthost_error **error);
fthost_completions *fthost_sample_under(fthost_trainer *trainer, const char *policy, const fthost_tokens *prompts,
                                        size_t count, const fthost_sampling *options, fthost_error **error);

// Distillation

typedef struct {
    /// The number of likeliest tokens to find at each position. By default none.
    uint32_t top_k;
    /// By default 1.
    double temperature;
    const char *policy;
} fthost_token_scoring;

/// What a model predicted for each token of a sequence. Nothing predicts the first token, so its entries are zero.
typedef struct {
    /// The log-probability of each token, given the tokens before it.
    fthost_floats log_probs;
    uint32_t top_k;
    /// Entries `i * top_k` up to `(i + 1) * top_k` are the likeliest ids in the place of token `i`, likeliest first.
    fthost_tokens top_tokens;
    /// The log-probability of each of `top_tokens`.
    fthost_floats top_log_probs;
    fthost_value details;
} fthost_token_scores;

typedef struct {
    fthost_token_scores *items;
    size_t count;
} fthost_predictions;

/// Scores every token of each sequence.
fthost_predictions *fthost_score_tokens(fthost_trainer *trainer, const fthost_tokens *sequences, size_t count,
                                        const fthost_token_scoring *options, fthost_error **error);

/// A sequence with several weighted targets in the place of each token. `targets` and `weights` are laid out like
/// `top_tokens`, and the first token's weights are zero.
typedef struct {
    fthost_tokens tokens;
    uint32_t targets_per_token;
    fthost_tokens targets;
    fthost_floats weights;
} fthost_soft_example;

/// Makes a teacher's top k into a student's targets. `teacher` holds the scores of the example's tokens.
/// Each token's weight is shared among its k targets in proportion to the teacher's probabilities. So the teacher's
/// distribution is renormalized over its top k, and a prompt's tokens stay untrained.
fthost_soft_example *fthost_soft_example_new(fthost_example example, const fthost_token_scores *teacher,
                                             fthost_error **error);

typedef struct {
    /// Scores the targets of every token, including those of a token whose weights are all zero.
    bool all_positions;
    /// By default 1.
    double temperature;
    /// Only `fthost_score_targets` takes one.
    const char *policy;
} fthost_target_scoring;

/// Returns one log-probability per target, and zeros at a token whose weights are all zero. Dropout is off.
fthost_scores *fthost_score_targets(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count,
                                    const fthost_target_scoring *options, fthost_error **error);
/// Scores the targets, and adds the gradient of -sum(weight * log-prob) to the pending gradient.
fthost_scores *fthost_forward_backward_targets(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count,
                                               const fthost_target_scoring *options, fthost_error **error);
/// Adds the gradient of -sum(weight * log-prob) / sum(weight). That loss goes to `loss`, unless that is NULL.
bool fthost_soft_cross_entropy(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count, double *loss,
                               fthost_error **error);

// Preferences and rewards

typedef struct {
    double loss;
    /// An object of numbers, such as DPO's `rewards/accuracies`.
    fthost_value metrics;
    /// As from `fthost_forward_backward`. A pair has two items, the chosen reply's first.
    fthost_scores scores;
    fthost_value details;
} fthost_loss_report;

/// Two replies to one prompt. A reply's log-probability is sum(weight * log-prob).
typedef struct {
    fthost_example chosen, rejected;
} fthost_pair;

typedef struct {
    /// The policy under which the host scores the pairs. By default `initial`.
    const char *reference;
    /// In its place, two numbers per pair: the chosen and the rejected reply's log-probability under any reference.
    const double *reference_log_probs;
    /// These have the meanings of a config's keys. By default `sigmoid`, 0.1, 0, 0 and 0.5.
    const char *pref_loss;
    double pref_beta, pref_ftx, dpo_label_smoothing, simpo_gamma;
    /// Sets `simpo_gamma` to zero.
    bool zero_simpo_gamma;
    /// By default 1.
    double temperature;
    /// Sums the loss over the pairs, instead of taking the mean.
    bool sum_loss;
    /// Reports the loss without adding a gradient. Dropout is then off.
    bool forward_only;
} fthost_dpo_options;

/// Adds the gradient of the DPO loss to the pending gradient. `lora_dropout` applies.
fthost_loss_report *fthost_dpo(fthost_trainer *trainer, const fthost_pair *pairs, size_t count,
                               const fthost_dpo_options *options, fthost_error **error);

/// A sampled sequence. Each list has one entry per token, which is ignored where the token's weight is zero.
typedef struct {
    fthost_example example;
    /// The log-probabilities under the policy that sampled the tokens.
    fthost_floats old_log_probs;
    fthost_floats advantages;
} fthost_rollout;

/// Joins a prompt and a completion that was sampled from it. Each of the completion's tokens gets `advantage`.
fthost_rollout *fthost_rollout_new(fthost_tokens prompt, const fthost_completion *completion, double advantage);

typedef struct {
    /// `clip` is 0.2 by default, and is the default of the other two.
    double clip, clip_low, clip_high;
    /// Sets `clip` to zero.
    bool zero_clip;
    /// By default 1.
    double temperature;
    /// Sums the loss over the tokens, instead of dividing it by the sum of the weights.
    bool sum_loss;
    /// Reports the loss without adding a gradient. Dropout is then off.
    bool forward_only;
} fthost_policy_gradient_options;

/// Adds the gradient of the clipped loss of PPO and GRPO. With r = exp(log-prob - old log-prob) and A the advantage, a
/// token's loss is -weight * min(r * A, clamp(r, 1 - clip_low, 1 + clip_high) * A). `lora_dropout` applies.
fthost_loss_report *fthost_policy_gradient(fthost_trainer *trainer, const fthost_rollout *batch, size_t count,
                                           const fthost_policy_gradient_options *options, fthost_error **error);

/// Returns a reward model's score of each sequence, taken at its last token. The config must say `stage: rm`.
fthost_floats *fthost_rewards(fthost_trainer *trainer, const char *policy, const fthost_tokens *sequences, size_t count,
                              fthost_error **error);

// Texts in the log

/// It logs `text`, or the list `texts` if `text` is NULL.
typedef struct {
    const char *name;
    const char *text;
    const char *const *texts;
    size_t text_count;
} fthost_note;

/// Works like `fthost_log`, and adds the notes to the same entry. Only the figures are plotted.
bool fthost_log_with_notes(fthost_trainer *trainer, const fthost_figure *figures, size_t figure_count,
                           const fthost_note *notes, size_t note_count, fthost_error **error);

#ifdef __cplusplus
}
#endif

#endif
