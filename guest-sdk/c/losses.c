// The losses: DPO and the clipped policy gradient, which the host computes, and cross-entropy over several targets.

#include <math.h>
#include <stdlib.h>

#include "internal.h"

static fthost_loss_report *own_report(const abi_result *result, fthost_error **error) {
    if (!fth_succeeded(result, error)) return NULL;
    const abi_loss_report *from = &result->loss_report;
    fthost_loss_report report = {from->loss, {from->metrics.chars}, fth_scores(from->scores), {from->details.chars}};
    return OWN(report);
}

fthost_loss_report *fthost_dpo(fthost_trainer *trainer, const fthost_pair *pairs, size_t count,
                               const fthost_dpo_options *options, fthost_error **error) {
    fth_writer json = fth_dpo_json(options);
    if (!fth_can_call(trainer, json, error)) return NULL;
    const double *references = options ? options->reference_log_probs : NULL;
    abi_result result;
    abi_dpo(trainer->handle, pairs, count, references, references ? 2 * count : 0, json.chars, json.size, &result);
    free(json.chars);
    return own_report(&result, error);
}

fthost_rollout *fthost_rollout_new(fthost_tokens prompt, const fthost_completion *completion, double advantage) {
    fthost_example example = fth_example(prompt, completion->tokens);
    size_t count = example.tokens.count;
    float *old_log_probs = fth_part(count, sizeof *old_log_probs);
    float *advantages = fth_part(count, sizeof *advantages);
    for (size_t at = prompt.count; at < count; at++) {
        old_log_probs[at] = completion->log_probs.values[at - prompt.count];
        advantages[at] = (float)advantage;
    }
    fthost_rollout rollout = {example, {old_log_probs, count}, {advantages, count}};
    return OWN(rollout);
}

fthost_loss_report *fthost_policy_gradient(fthost_trainer *trainer, const fthost_rollout *batch, size_t count,
                                           const fthost_policy_gradient_options *options, fthost_error **error) {
    fth_writer json = fth_policy_gradient_json(options);
    if (!fth_can_call(trainer, json, error)) return NULL;
    abi_result result;
    abi_policy_gradient(trainer->handle, batch, count, json.chars, json.size, &result);
    free(json.chars);
    return own_report(&result, error);
}

/// Copies the batch with every weight divided by `total`. The copy shares the batch's tokens and targets.
static fthost_soft_example *normalized(const fthost_soft_example *batch, size_t count, double total) {
    fthost_soft_example *copy = fth_part(count, sizeof *copy);
    for (size_t row = 0; row < count; row++) {
        fthost_floats given = batch[row].weights;
        float *weights = fth_part(given.count, sizeof *weights);
        for (size_t at = 0; at < given.count; at++) weights[at] = (float)(given.values[at] / total);
        copy[row] = batch[row];
        copy[row].weights.values = weights;
    }
    return fth_own(copy, count * sizeof *copy, NULL);
}

bool fthost_soft_cross_entropy(fthost_trainer *trainer, const fthost_soft_example *batch, size_t count, double *loss,
                               fthost_error **error) {
    double total = 0;
    for (size_t row = 0; row < count; row++) {
        for (size_t at = 0; at < batch[row].weights.count; at++) total += batch[row].weights.values[at];
    }
    if (!isfinite(total) || total <= 0) {
        return fth_invalid(error, "bad-argument", -1, "the batch's weights must be finite, and add up to more than 0");
    }
    FTHOST_SCOPED fthost_soft_example *scaled = normalized(batch, count, total);
    FTHOST_SCOPED fthost_scores *scores = fthost_forward_backward_targets(trainer, scaled, count, NULL, error);
    if (!scores) return false;

    double sum = 0;
    for (size_t row = 0; row < count; row++) {
        fthost_floats weights = batch[row].weights;
        for (size_t at = 0; at < weights.count; at++) sum += (double)weights.values[at] * scores->items[row].values[at];
    }
    if (loss) *loss = -sum / total;
    return true;
}
