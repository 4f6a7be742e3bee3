// Write fthost experiments in JavaScript or TypeScript. Every call is synchronous.

// oxlint-disable-next-line typescript/triple-slash-reference -- ambient modules cannot be imported
/// <reference path="../generated/types/guest.d.ts" preserve="true" />

export { budget, type Usage } from "./budget.ts";
export type { Message, Tool, ToolCall } from "./chat.ts";
export { type Config, readConfig } from "./config.ts";
export { SoftExample, type TokenScores } from "./distillation.ts";
export { CancelledError, DeniedError, FailedError, FthostError, InvalidError, OverBudgetError } from "./errors.ts";
export { type Completion, Example, type Row } from "./example.ts";
export { readTextFile, writeTextFile } from "./files.ts";
export type { Details } from "./details.ts";
export * as losses from "./losses.ts";
export { type LossReport, type PairLogProbs, Rollout } from "./objectives.ts";
export type {
  AdamWOptions,
  LossOptions,
  Policy,
  PolicyGradientOptions,
  PreferenceOptions,
  SampleOptions,
  ScoreOptions,
  ScoreTargetsOptions,
  ScoreTokensOptions,
  SnapshotName,
} from "./options.ts";
export { args, exit } from "./process.ts";
export { type LogEntry, type Plan, plan, type Report, type ReportWithMetrics, Run, runExp, waitAny } from "./runs.ts";
export { Trainer, type TrainerInfo } from "./trainer.ts";
