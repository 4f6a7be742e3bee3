// Calls `fthost_run_exp` in a loop. Each call gives back all the memory that it took.

#include <inttypes.h>
#include <stdio.h>

#include "fthost.h"

int main(int argc, char **argv) {
    FTHOST_SCOPED fthost_config *config = fthost_config_from_file(argc > 1 ? argv[1] : "train.yaml", FTHOST_OR_EXIT);
    for (int call = 1; call <= 5; call++) {
        FTHOST_SCOPED fthost_report *report = fthost_run_exp(config, FTHOST_OR_EXIT);
        FTHOST_SCOPED fthost_usage *usage = fthost_budget();
        printf("call %d: loss %.4f, peak %" PRIu64 " of %" PRIu64 " MiB planned, %" PRIu64 " bytes held afterwards\n",
               call, report->train_loss, report->peak_bytes >> 20, report->planned_bytes >> 20, usage->held_bytes);
    }
}
