// The `budget` and `runs` interfaces.

#include <math.h>
#include <stdlib.h>

#include "internal.h"

struct fthost_run {
    int32_t handle;
    bool open;
};

fthost_usage *fthost_budget(void) {
    abi_usage from;
    abi_budget(&from);
    fthost_usage usage = {from.limit_bytes, from.held_bytes, from.peak_bytes, {from.details.chars}};
    return OWN(usage);
}

static fthost_report *own_report(abi_report from) {
    fthost_report report = {
        .steps = from.steps,
        .train_loss = from.train_loss.is_some ? from.train_loss.value : NAN,
        .eval_loss = from.eval_loss.is_some ? from.eval_loss.value : NAN,
        .planned_bytes = from.planned_bytes,
        .peak_bytes = from.peak_bytes,
        .output_dir = from.output_dir.chars,
        .details = {from.details.chars},
    };
    return OWN(report);
}

fthost_report *fthost_run_exp(const fthost_config *config, fthost_error **error) {
    abi_result result;
    return fth_call_with_config(abi_run_exp, config, &result, error) ? own_report(result.report) : NULL;
}

double fthost_metric(const fthost_report *report, const char *name) {
    return fthost_number(fthost_get(fthost_get(report->details, "metrics"), name));
}

fthost_memory_plan *fthost_plan(const fthost_config *config, fthost_error **error) {
    abi_result result;
    if (!fth_call_with_config(abi_plan_run, config, &result, error)) return NULL;
    fthost_memory_plan plan = {result.plan.fits, result.plan.planned_bytes, {result.plan.details.chars}};
    return OWN(plan);
}

void fthost_run_close(fthost_run *run) {
    if (!run || !run->open) return;
    run->open = false;
    abi_run_drop(run->handle);
}

static void release(void *run) { fthost_run_close(run); }

fthost_run *fthost_run_start(const fthost_config *config, fthost_error **error) {
    abi_result result;
    if (!fth_call_with_config(abi_run_start, config, &result, error)) return NULL;
    return fth_own(&(fthost_run){result.handle, true}, sizeof(fthost_run), release);
}

static bool is_open(const fthost_run *run, fthost_error **error) {
    return (run && run->open) || fth_invalid(error, "closed", -1, "the run is %s", run ? "closed" : "NULL");
}

fthost_log_entry *fthost_run_next_log(fthost_run *run, fthost_error **error) {
    if (!is_open(run, error)) return NULL;
    abi_option_string next;
    abi_run_next_log(run->handle, &next);
    if (!next.is_some) return NULL;
    fthost_value details = {next.value.chars};
    fthost_log_entry entry = {
        .step = (uint64_t)fthost_number(fthost_get(details, "step")),
        .loss = fthost_number(fthost_get(details, "loss")),
        .eval_loss = fthost_number(fthost_get(details, "eval_loss")),
        .details = details,
    };
    return OWN(entry);
}

bool fthost_run_stop(fthost_run *run, fthost_error **error) {
    if (!is_open(run, error)) return false;
    abi_run_stop(run->handle);
    return true;
}

fthost_report *fthost_run_wait(fthost_run *run, fthost_error **error) {
    if (!is_open(run, error)) return NULL;
    abi_result result;
    abi_run_wait(run->handle, &result);
    return fth_succeeded(&result, error) ? own_report(result.report) : NULL;
}

int fthost_wait_any(fthost_run *const *runs, size_t count, fthost_error **error) {
    for (size_t at = 0; at < count; at++) {
        if (!runs[at] || !runs[at]->open) {
            fth_invalid(error, "closed", (int)at, "runs[%zu] is %s", at, runs[at] ? "closed" : "NULL");
            return -1;
        }
    }
    int32_t *handles = fth_resize(NULL, count, sizeof *handles);
    for (size_t at = 0; at < count; at++) handles[at] = runs[at]->handle;
    abi_option_u32 ready;
    abi_wait_any(handles, count, &ready);
    free(handles);
    return ready.is_some ? (int)ready.value : -1;
}
