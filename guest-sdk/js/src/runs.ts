import * as host from "fthost:train/runs@0.1.0";

import { type Config, toConfig } from "./config.ts";
import { type Details, parseDetails } from "./details.ts";
import { attempt } from "./errors.ts";
import { Handle } from "./handle.ts";
import { toList, unexpected } from "./lower.ts";

/** What a finished run did. */
export interface Report {
  steps: number;
  trainLoss: number | undefined;
  evalLoss: number | undefined;
  plannedBytes: number;
  /** As the system measured. */
  peakBytes: number;
  outputDir: string;
  /** All that `fthost train --json` prints. */
  details: Details;
}

/** What {@link runExp} and {@link Run.wait} return. */
export interface ReportWithMetrics extends Report {
  /** The metrics of the run's result, such as `eval_accuracy` and `predict_rouge-l`. */
  metrics: Record<string, number>;
}

export interface Plan {
  fits: boolean;
  plannedBytes: number;
  /** All that `fthost plan --json` prints. */
  details: Details;
}

/** It has either a `loss` or an `evalLoss`. */
export interface LogEntry {
  step: number;
  loss: number | undefined;
  evalLoss: number | undefined;
  /** The whole entry. */
  details: Details;
}

function fromReport(report: host.Report): ReportWithMetrics {
  const details = parseDetails<{ metrics?: Record<string, number> }>(report.details);
  return {
    steps: Number(report.steps),
    trainLoss: report.trainLoss,
    evalLoss: report.evalLoss,
    plannedBytes: Number(report.plannedBytes),
    peakBytes: Number(report.peakBytes),
    outputDir: report.outputDir,
    metrics: details.metrics ?? {},
    details,
  };
}

/** Trains to the end. On return, nothing of the run is left on any device. */
export function runExp(config: Config): ReportWithMetrics {
  return fromReport(attempt(() => host.runExp(toConfig(config))));
}

/** Says what {@link runExp} would need, without reading weights. */
export function plan(config: Config): Plan {
  const { fits, plannedBytes, details } = attempt(() => host.plan(toConfig(config)));
  return { fits, plannedBytes: Number(plannedBytes), details: parseDetails(details) };
}

let resourceOf: (run: Run) => host.Run;

/** A run that proceeds while the experiment watches. Declare it with `using`, or call `close`. */
export class Run implements Disposable, Iterable<LogEntry> {
  readonly #handle: Handle<host.Run>;

  static {
    resourceOf = (run) => run.#handle.resource;
  }

  private constructor(config: Config) {
    const resource = attempt(() => host.Run.start(toConfig(config)));
    this.#handle = new Handle("run", resource);
  }

  /** Takes the leanest plan, to leave room for other runs, unless the config has a `memory_budget`. */
  static start(config: Config): Run {
    return new Run(config);
  }

  /** Waits for the next log entry. Undefined once the run has ended. */
  nextLog(): LogEntry | undefined {
    const json = this.#handle.resource.nextLog();
    if (json === undefined) return undefined;
    const details = parseDetails<{ step: number; loss?: number; eval_loss?: number }>(json);
    return { step: details.step, loss: details.loss, evalLoss: details.eval_loss, details };
  }

  /** The log entries, until the run ends. Leaving the loop early does not end the run. */
  *[Symbol.iterator](): Generator<LogEntry, void> {
    for (let entry = this.nextLog(); entry !== undefined; entry = this.nextLog()) yield entry;
  }

  /** Asks the run to save and end after its current step. */
  stop(): void {
    this.#handle.resource.stop();
  }

  /** Waits for the end, with the same guarantee as {@link runExp}. */
  wait(): ReportWithMetrics {
    return fromReport(attempt(() => this.#handle.resource.wait()));
  }

  /** Cancels the run if it has not ended, and gives its memory back. Closing twice is harmless. */
  close(): void {
    this.#handle.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

/** Waits until one of `runs` has a log entry or has ended, and returns its index. Undefined if there are no runs. */
export function waitAny(runs: readonly Run[]): number | undefined {
  const resources = toList("runs", runs).map((run, index) => {
    if (!(run instanceof Run)) throw unexpected(`runs[${index}]`, run, "a Run", index);
    return resourceOf(run);
  });
  return host.waitAny(resources);
}
