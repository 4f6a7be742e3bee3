// The two halves of distillation: a teacher's likeliest tokens, and a student's weighted targets.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

typedef void targets_method(int32_t, const fthost_soft_example *, size_t, const char *, size_t, abi_result *);

fthost_predictions *fthost_score_tokens(fthost_trainer *trainer, const fthost_tokens *sequences, size_t count,
                                        const fthost_token_scoring *options, fthost_error **error) {
    fth_writer json = fth_token_scoring_json(options);
    if (!fth_can_call(trainer, json, error)) return NULL;
    abi_result result;
    abi_score_tokens(trainer->handle, sequences, count, json.chars, json.size, &result);
    free(json.chars);
    if (!fth_succeeded(&result, error)) return NULL;

    const abi_token_scores *from = result.list.items;
    fthost_predictions all = {fth_part(result.list.count, sizeof *all.items), result.list.count};
    for (size_t at = 0; at < all.count; at++, from++) {
        all.items[at] = (fthost_token_scores){
            .log_probs = from->log_probs,
            .top_k = options ? options->top_k : 0,
            .top_tokens = from->top_tokens,
            .top_log_probs = from->top_log_probs,
            .details = {from->details.chars},
        };
    }
    return OWN(all);
}

static fthost_tokens copy_tokens(fthost_tokens tokens) {
    uint32_t *ids = fth_part(tokens.count, sizeof *ids);
    if (tokens.count) memcpy(ids, tokens.ids, tokens.count * sizeof *ids);
    return (fthost_tokens){ids, tokens.count};
}

static bool scores_the_example(const fthost_token_scores *teacher, fthost_example example, fthost_error **error) {
    if (!teacher) return fth_invalid(error, "bad-argument", -1, "teacher is NULL");
    if (!teacher->top_k) {
        return fth_invalid(error, "bad-argument", -1,
                           "the teacher's scores have no top tokens; give fthost_score_tokens a top_k of at least 1");
    }
    size_t scored = teacher->top_log_probs.count / teacher->top_k;
    if (scored == example.weights.count) return true;
    return fth_invalid(error, "bad-argument", -1, "the teacher scored %zu tokens; expected the example's %zu", scored,
                       example.weights.count);
}

fthost_soft_example *fthost_soft_example_new(fthost_example example, const fthost_token_scores *teacher,
                                             fthost_error **error) {
    if (!scores_the_example(teacher, example, error)) return NULL;
    size_t top_k = teacher->top_k;
    float *weights = fth_part(teacher->top_log_probs.count, sizeof *weights);
    for (size_t at = 0; at < example.weights.count; at++) {
        const float *log_probs = teacher->top_log_probs.values + at * top_k;
        double mass = 0;
        for (size_t rank = 0; rank < top_k; rank++) mass += exp(log_probs[rank]);
        for (size_t rank = 0; rank < top_k; rank++) {
            weights[at * top_k + rank] = (float)(example.weights.values[at] * exp(log_probs[rank]) / mass);
        }
    }
    fthost_soft_example soft = {
        .tokens = copy_tokens(example.tokens),
        .targets_per_token = teacher->top_k,
        .targets = copy_tokens(teacher->top_tokens),
        .weights = {weights, teacher->top_log_probs.count},
    };
    return OWN(soft);
}

static fthost_scores *score_targets(fthost_trainer *trainer, targets_method *method, const fthost_soft_example *batch,
                                    size_t count, const fthost_target_scoring *options, fthost_error **error) {
    fth_writer json = fth_target_scoring_json(options);
    if (!fth_can_call(trainer, json, error)) return NULL;
    abi_result result;
    method(trainer->handle, batch, count, json.chars, json.size, &result);
    free(json.chars);
    if (!fth_succeeded(&result, error)) return NULL;
    fthost_scores scores = fth_scores(result.list);
    return OWN(scores);
}

fthost_scores *fthost_score_targets(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count,
                                    const fthost_target_scoring *options, fthost_error **error) {
    return score_targets(trainer, abi_score_targets, batch, count, options, error);
}

fthost_scores *fthost_forward_backward_targets(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count,
                                               const fthost_target_scoring *options, fthost_error **error) {
    return score_targets(trainer, abi_forward_backward_targets, batch, count, options, error);
}
