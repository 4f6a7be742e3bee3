// The contract in wit/train.wit, as the component model's canonical ABI lays it out. Its types are frozen.
//
// Strings and lists are passed as a pointer and a length. A result of more than one word is written to the last
// argument, with its strings and lists in memory from `cabi_realloc`.
#ifndef FTHOST_ABI_H
#define FTHOST_ABI_H

#include "fthost.h"

#ifndef __wasm32__
#error "fthost experiments are compiled for wasm32-wasi"
#endif

typedef struct {
    bool is_some;
    double value;
} abi_option_f64;

typedef struct {
    bool is_some;
    uint32_t value;
} abi_option_u32;

typedef struct {
    bool is_some;
    fthost_text value;
} abi_option_string;

typedef struct {
    void *items;
    size_t count;
} abi_list;

typedef struct {
    uint8_t kind;
    union {
        struct {
            fthost_text message, details;
        } problem;
        struct {
            uint64_t needed_bytes, available_bytes;
            fthost_text advice, details;
        } shortfall;
    };
} abi_error;

typedef struct {
    uint64_t limit_bytes, held_bytes, peak_bytes;
    fthost_text details;
} abi_usage;

typedef struct {
    uint64_t steps;
    abi_option_f64 train_loss, eval_loss;
    uint64_t planned_bytes, peak_bytes;
    fthost_text output_dir, details;
} abi_report;

typedef struct {
    bool fits;
    uint64_t planned_bytes;
    fthost_text details;
} abi_plan;

typedef struct {
    fthost_example example;
    fthost_text details;
} abi_row;

typedef struct {
    fthost_floats log_probs;
    fthost_text details;
} abi_scores;

typedef struct {
    fthost_tokens tokens;
    fthost_text text;
    fthost_floats log_probs;
    fthost_text finish_reason, details;
} abi_completion;

typedef struct {
    fthost_floats log_probs;
    fthost_tokens top_tokens;
    fthost_floats top_log_probs;
    fthost_text details;
} abi_token_scores;

typedef struct {
    double loss;
    fthost_text metrics;
    abi_list scores;
    fthost_text details;
} abi_loss_report;

/// Any `result<T, error>`. No `T` is aligned more strictly than `error`, so all begin at the same offset.
typedef struct {
    bool failed;
    union {
        abi_error error;
        int32_t handle;
        double number;
        fthost_text text;
        abi_list list;
        abi_report report;
        abi_plan plan;
        abi_row row;
        abi_loss_report loss_report;
    };
} abi_result;

#define LAYOUT(type, size, field, offset) _Static_assert(sizeof(type) == size && offsetof(type, field) == offset, #type)
LAYOUT(fthost_text, 8, size, 4);
LAYOUT(fthost_tokens, 8, count, 4);
LAYOUT(fthost_floats, 8, count, 4);
LAYOUT(fthost_example, 16, weights, 8);
LAYOUT(fthost_soft_example, 28, targets, 12);
LAYOUT(fthost_pair, 32, rejected, 16);
LAYOUT(fthost_rollout, 32, advantages, 24);
LAYOUT(abi_option_f64, 16, value, 8);
LAYOUT(abi_option_u32, 8, value, 4);
LAYOUT(abi_option_string, 12, value, 4);
LAYOUT(abi_list, 8, count, 4);
LAYOUT(abi_error, 40, problem, 8);
LAYOUT(abi_usage, 32, details, 24);
LAYOUT(abi_report, 72, details, 64);
LAYOUT(abi_plan, 24, details, 16);
LAYOUT(abi_row, 24, details, 16);
LAYOUT(abi_scores, 16, details, 8);
LAYOUT(abi_completion, 40, details, 32);
LAYOUT(abi_token_scores, 32, details, 24);
LAYOUT(abi_loss_report, 32, details, 24);
LAYOUT(abi_result, 80, error, 8);
_Static_assert(FTHOST_INVALID == 0 && FTHOST_OVER_BUDGET == 1 && FTHOST_DENIED == 2 && FTHOST_CANCELLED == 3 &&
                   FTHOST_FAILED == 4,
               "the kinds are the cases of `error`, in order");

#define IMPORT(interface, name) __attribute__((import_module("fthost:train/" interface "@0.1.0"), import_name(name)))
#define RUN(name) IMPORT("runs", "[method]run." name)
#define TRAINER(name) IMPORT("training", "[method]trainer." name)

IMPORT("budget", "current") void abi_budget(abi_usage *);

IMPORT("runs", "run-exp") void abi_run_exp(const char *config, size_t, abi_result *);
IMPORT("runs", "plan") void abi_plan_run(const char *config, size_t, abi_result *);
IMPORT("runs", "wait-any") void abi_wait_any(const int32_t *runs, size_t, abi_option_u32 *);
IMPORT("runs", "[static]run.start") void abi_run_start(const char *config, size_t, abi_result *);
IMPORT("runs", "[resource-drop]run") void abi_run_drop(int32_t);
RUN("next-log") void abi_run_next_log(int32_t, abi_option_string *);
RUN("stop") void abi_run_stop(int32_t);
RUN("wait") void abi_run_wait(int32_t, abi_result *);

IMPORT("training", "[static]trainer.open") void abi_trainer_open(const char *config, size_t, abi_result *);
IMPORT("training", "[resource-drop]trainer") void abi_trainer_drop(int32_t);
TRAINER("info") void abi_info(int32_t, fthost_text *);
TRAINER("reset") void abi_reset(int32_t, const char *config, size_t, abi_result *);
TRAINER("encode") void abi_encode(int32_t, const char *text, size_t, abi_result *);
TRAINER("decode") void abi_decode(int32_t, const uint32_t *tokens, size_t, abi_result *);
TRAINER("encode-chat") void abi_encode_chat(int32_t, const char *chat, size_t, abi_result *);
TRAINER("examples") void abi_examples(int32_t, const char *split, size_t, uint64_t start, uint32_t count, abi_result *);
TRAINER("log-probs")
void abi_log_probs(int32_t, const fthost_example *batch, size_t, const char *options, size_t, abi_result *);
TRAINER("forward-backward")
void abi_forward_backward(int32_t, const fthost_example *batch, size_t, const char *options, size_t, abi_result *);
TRAINER("score-tokens")
void abi_score_tokens(int32_t, const fthost_tokens *sequences, size_t, const char *options, size_t, abi_result *);
TRAINER("score-targets")
void abi_score_targets(int32_t, const fthost_soft_example *batch, size_t, const char *options, size_t, abi_result *);
TRAINER("rewards")
void abi_rewards(int32_t, const fthost_tokens *sequences, size_t, const char *options, size_t, abi_result *);
TRAINER("forward-backward-targets")
void abi_forward_backward_targets(int32_t, const fthost_soft_example *batch, size_t, const char *options, size_t,
                                  abi_result *);
TRAINER("dpo")
void abi_dpo(int32_t, const fthost_pair *pairs, size_t, const double *reference_log_probs, size_t, const char *options,
             size_t, abi_result *);
TRAINER("policy-gradient")
void abi_policy_gradient(int32_t, const fthost_rollout *batch, size_t, const char *options, size_t, abi_result *);
TRAINER("optim-step")
void abi_optim_step(int32_t, double learning_rate, double beta1, double beta2, double epsilon, double weight_decay,
                    int32_t clips, double max_grad_norm, abi_result *);
TRAINER("discard-gradient") void abi_discard_gradient(int32_t);
TRAINER("sample")
void abi_sample(int32_t, const fthost_tokens *prompts, size_t, const char *options, size_t, abi_result *);
TRAINER("snapshot") void abi_snapshot(int32_t, const char *name, size_t, abi_result *);
TRAINER("drop-snapshot") void abi_drop_snapshot(int32_t, const char *name, size_t, abi_result *);
TRAINER("log") void abi_log(int32_t, const char *entry, size_t, abi_result *);
TRAINER("save") void abi_save(int32_t, const char *dir, size_t, abi_result *);
TRAINER("load") void abi_load(int32_t, const char *dir, size_t, abi_result *);

#endif
