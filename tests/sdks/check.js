// Tests the JavaScript SDK. It is the `main.js` of a new project, and runs in a copy of tests/reference/llama.

import * as fthost from "fthost";
import { args, budget, Example, exit, losses, plan, readConfig, readTextFile, Run, runExp, Trainer } from "fthost";

const { DeniedError, FthostError, InvalidError, OverBudgetError, waitAny, writeTextFile } = fthost;
const { Rollout, SoftExample } = fthost;

/** @typedef {{ input_ids: number[], labels: number[] }} Labelled */

/** @type {(holds: unknown, complaint: string) => asserts holds} */
function assert(holds, complaint) {
  if (!holds) throw new Error(complaint);
}

/** @type {(found: unknown, wanted: unknown) => void} */
function equal(found, wanted) {
  const [left, right] = [JSON.stringify(found), JSON.stringify(wanted)];
  assert(left === right, `found ${left}; expected ${right}`);
}

/** @type {(found: number | undefined, wanted: number | undefined, tolerance: number) => void} */
function near(found, wanted, tolerance) {
  assert(Math.abs((found ?? NaN) - (wanted ?? NaN)) <= tolerance, `found ${found}; expected ${wanted} ± ${tolerance}`);
}

/** @type {<E extends Error>(kind: new (...parameters: never[]) => E, call: () => unknown) => E} */
function throws(kind, call) {
  try {
    call();
  } catch (error) {
    if (error instanceof kind) return error;
    throw error;
  }
  throw new Error(`nothing was thrown; expected ${kind.name}`);
}

/** @type {(reason: string, index: number | undefined, call: () => unknown) => void} */
function invalid(reason, index, call) {
  const error = throws(InvalidError, call);
  assert(error instanceof FthostError && error.message !== "", "an error lacks its base class or its message");
  equal([error.reason, error.index, error.details.index], [reason, index, index]);
}

/** @type {<T>(list: readonly T[]) => T} */
function first([item]) {
  assert(item !== undefined, "the list is empty");
  return item;
}

/** @type {(row: Labelled) => Example} */
const weighted = ({ input_ids, labels }) => ({ tokens: input_ids, weights: labels.map((id) => Number(id !== -100)) });

/** @type {(values: readonly number[]) => number} */
const sum = (values) => values.reduce((total, value) => total + value, 0);

if (args[0] === "raise") throw new Error("told to fail");
if (args[0] === "exit") exit(7);
if (args[0] === "reject") void (async () => JSON.parse("told to fail"))();

const expected = JSON.parse(readTextFile("expected.json"));
/** @type {Example[]} */
const batch = JSON.parse(readTextFile("batch.json")).map(weighted);
const config = { ...readConfig("train.yaml"), output_dir: "saves/check", overwrite_output_dir: true };
const newAdapter = { ...config, adapter_name_or_path: undefined };
/** @type {losses.Pair[]} */
const pairs = expected.dpo.pairs.map((/** @type {{ chosen: Labelled, rejected: Labelled }} */ pair) => [
  weighted(pair.chosen),
  weighted(pair.rejected),
]);

function filesStayInsideTheirGrants() {
  const long = "é你".repeat(300_000);
  writeTextFile("saves/notes/deep/a.txt", long);
  writeTextFile("./saves/notes/deep/a.txt", "!", { append: true });
  assert(readTextFile("saves/notes/deep/a.txt") === `${long}!`, "the text came back changed");
  writeTextFile("saves/notes/deep/a.txt", "[1]");
  equal(readTextFile("saves/notes/deep/a.txt"), "[1]");
  invalid("bad-config", undefined, () => readConfig("saves/notes/deep/a.txt"));
  invalid("not-found", undefined, () => readConfig("absent.yaml"));
  invalid("bad-file", undefined, () => readTextFile("model/model.safetensors"));
  equal(throws(DeniedError, () => writeTextFile("a.txt", "")).reason, "not-granted");
  equal(readConfig("model/config.json").model_type, "llama");
}

function runExpMatchesLlamaFactory() {
  const planned = plan(config);
  const report = runExp(config);
  equal([planned.fits, planned.plannedBytes, planned.details.fits], [true, report.plannedBytes, true]);
  equal([report.steps, report.outputDir, report.evalLoss, report.details.steps], [6, "saves/check", undefined, 6]);
  /** @type {{ loss: number }[]} */
  const steps = expected.llamafactory.steps;
  near(report.trainLoss, sum(steps.map(({ loss }) => loss)) / 6, 5e-4);
  assert(report.peakBytes > 0 && budget().peakBytes >= report.plannedBytes, "no peak was recorded");
  assert(budget().limitBytes >= report.plannedBytes && "devices" in budget().details, "the budget is not described");
}

function refusalsHaveTheirClasses() {
  const tight = { ...config, memory_budget: "1MiB" };
  equal(plan(tight).fits, false);
  const error = throws(OverBudgetError, () => runExp(tight));
  equal([error.reason, error.neededBytes], ["over-budget", error.details.leanest_bytes]);
  assert(error.neededBytes > error.availableBytes && error.availableBytes <= 2 ** 20, "the shortfall is wrong");
  assert(error.advice !== "" && error.message.includes(error.advice), "the advice is missing");
  equal(throws(DeniedError, () => runExp({ ...config, output_dir: "output" })).reason, "not-granted");
  assert(throws(InvalidError, () => plan({ ...config, lora_rnak: 4 })).message.includes("lora_rnak"), "no key named");
  for (const lost of [NaN, Infinity, new Set([1]), [undefined], () => 1, 1n]) {
    invalid("bad-config", undefined, () => plan({ ...config, weight_decay: lost }));
  }
}

function runsAreWatchedStoppedAndClosed() {
  using short = Run.start({ ...config, max_steps: 2, val_size: 2, eval_strategy: "steps", eval_steps: 2 });
  const entries = [...short];
  equal(entries.map(({ step }) => step).slice(0, 3), [1, 2, 2]);
  assert(entries[1]?.loss !== undefined && entries[1].details.grad_norm !== undefined, "the entry is incomplete");
  near(short.wait().evalLoss, entries.at(-1)?.evalLoss, 0);
  equal([short.nextLog(), waitAny([])], [undefined, undefined]);

  using long = Run.start({ ...config, max_steps: 1e6, output_dir: "saves/long" });
  equal(waitAny([long]), 0);
  near(long.nextLog()?.loss, expected.llamafactory.steps[0].loss, 5e-4);
  assert(budget().heldBytes > 0, "an open run holds nothing");
  long.stop();
  equal(long.wait().details.stopped, true);
  long.close();
  long.close();
  invalid("closed", undefined, () => long.wait());
  invalid("closed", undefined, () => waitAny([short, long]));

  using abandoned = Run.start({ ...config, max_steps: 1e6, output_dir: "saves/abandoned" });
  equal(abandoned.nextLog()?.step, 1);
}

function textIsEncoded() {
  using trainer = Trainer.open(config);
  const { step, cutoffLen, vocabSize, rows, stopTokenIds, plannedBytes, details } = trainer.info();
  equal([step, cutoffLen, vocabSize], [0, 256, readConfig("model/config.json").vocab_size]);
  equal([rows.train, rows.eval, stopTokenIds.includes(2), "limits" in details], [6, 0, true, true]);
  equal(budget().heldBytes, plannedBytes);
  equal(trainer.decode(trainer.encode("café 你好")), "café 你好");
  equal(trainer.encodeChat([{ role: "user", content: expected.greedy.message }]).tokens, expected.greedy.prompt_ids);
  const chat = trainer.encodeChat([{ role: "user", content: "Hi" }], [{ type: "function", function: { name: "add" } }]);
  assert(trainer.decode(chat.tokens).includes("add"), "the tool is not in the prompt");

  const all = trainer.examples();
  const { tokens, weights, truncated, columns, rejected } = first(all);
  equal({ tokens, weights }, weighted(expected.llamafactory.examples[0]));
  equal([all.length, truncated, columns.output, rejected], [6, false, "Green.", undefined]);
  equal(trainer.examples("train", 2, 3), all.slice(2, 5));

  const names = { prompt: "ask", chosen: "good", rejected: "bad" };
  const catalog = { ranked: { file_name: "ranked.json", ranking: true, columns: names } };
  writeTextFile("saves/data/dataset_info.json", JSON.stringify(catalog));
  writeTextFile("saves/data/ranked.json", JSON.stringify([{ ask: "Colour?", good: "Green.", bad: "Seven." }]));
  trainer.reset({ ...config, dataset_dir: "saves/data", dataset: "ranked" });
  assert(trainer.decode(first(trainer.examples()).rejected?.tokens ?? []).includes("Seven."), "no rejected reply");
}

function crossEntropyAndAdamWMatchPyTorch() {
  using trainer = Trainer.open(config);
  const total = sum(batch.flatMap(({ weights }) => weights));
  /** @type {(options?: fthost.ScoreOptions) => number} */
  const meanLoss = (options) => -sum(trainer.logProbs(batch, options).flat()) / total;
  near(meanLoss(), expected.lora.loss, 1e-5);
  near(meanLoss({ policy: "base" }), expected.lora.loss_without_adapter, 1e-5);
  const warm = trainer.forwardBackward(batch, { temperature: 2 });
  near(-sum(warm.flat()) / total, meanLoss({ temperature: 2 }), 1e-5);
  assert(Math.abs(meanLoss({ temperature: 2 }) - meanLoss()) > 0.01, "the temperature changed nothing");
  trainer.discardGradient();

  for (const { loss, grad_norm } of expected.adamw.steps) {
    near(losses.crossEntropy(trainer, batch), loss, 5e-4);
    near(trainer.optimStep(expected.adamw.lr, { weightDecay: expected.adamw.weight_decay }) / grad_norm, 1, 5e-4);
    trainer.log({ checked_loss: loss });
  }
  assert(readTextFile("saves/check/trainer_log.jsonl").includes("checked_loss"), "the figures were not logged");
  near(meanLoss({ policy: "initial" }), expected.lora.loss, 1e-5);
  const trained = meanLoss();
  trainer.save("saves/adapter");
  trainer.reset(config);
  near(meanLoss(), expected.lora.loss, 1e-5);
  trainer.load("saves/adapter");
  equal([meanLoss(), trainer.info().step], [trained, 5]);
}

function dpoMatchesPyTorch() {
  using trainer = Trainer.open(config);
  const [chosen, rejected] = expected.dpo.policy_log_probs[0];
  near(losses.margins(trainer, pairs)[0], chosen - rejected, 1e-3);
  const { loss, accuracy } = losses.dpo(trainer, pairs, { referenceMargins: losses.margins(trainer, pairs, "base") });
  near(loss, expected.dpo.loss, 5e-5);
  near(trainer.optimStep(1e-3, { maxGradNorm: null }) / expected.dpo.grad_norm, 1, 1e-4);
  const improved = losses.dpo(trainer, pairs);
  equal([accuracy, improved.accuracy, improved.loss < Math.LN2], [0, 1, true]);
  near(losses.dpo(trainer, pairs, { referenceMargins: [1e6, 1e6], beta: 1 }).loss, 1e6, 1e3);
  invalid("bad-argument", undefined, () => losses.dpo(trainer, pairs, { referenceMargins: [0] }));
  invalid("bad-argument", 1, () => losses.dpo(trainer, pairs, { referenceMargins: [0, NaN] }));
}

function samplesFeedThePolicyGradient() {
  using trainer = Trainer.open(config);
  const prompt = expected.greedy.prompt_ids;
  const greedy = first(trainer.sample([prompt], { maxNewTokens: 12, temperature: 0 }));
  equal([greedy.tokens, greedy.finishReason], [expected.greedy.new_ids, "length"]);
  const stopped = first(trainer.sample([prompt], { temperature: 0, stop: [expected.greedy.new_ids[2]] }));
  equal([stopped.text, stopped.finishReason], [trainer.decode(greedy.tokens.slice(0, 2)), "stop"]);
  const draw = (seed = 1) => first(trainer.sample([prompt], { maxNewTokens: 8, topK: 50, topP: 0.9, seed })).tokens;
  equal(draw(), draw());
  assert(String(draw()) !== String(draw(2)), "the seed changed nothing");

  const drawn = [Example.fromCompletion(prompt, greedy.tokens)];
  const before = losses.crossEntropy(trainer, drawn);
  near(before, -sum(greedy.logProbs) / 12, 1e-4);
  const norm = trainer.optimStep(0);
  /** @type {(ratio: number, advantage: number) => number} */
  const lossAt = (ratio, advantage) => {
    const old = greedy.logProbs.map((logProb) => logProb - Math.log(ratio));
    return losses.clippedPolicyGradient(trainer, drawn, [old], [advantage]);
  };
  for (const { ratio, advantage, loss, slope } of [
    { ratio: 1, advantage: 2, loss: -2, slope: 2 },
    { ratio: 2, advantage: 1, loss: -1.2, slope: 0 },
    { ratio: 2, advantage: -1, loss: 2, slope: 2 },
    { ratio: 0.5, advantage: 1, loss: -0.5, slope: 0.5 },
    { ratio: 0.5, advantage: -1, loss: 0.8, slope: 0 },
  ]) {
    near(lossAt(ratio, advantage), loss, 1e-3);
    near(trainer.optimStep(0) / norm, slope, 1e-3);
  }
  trainer.reset(config);
  lossAt(1, 1);
  trainer.optimStep(1e-3);
  assert(losses.crossEntropy(trainer, drawn) < before, "a rewarded completion became less likely");
  invalid("bad-argument", 0, () => losses.clippedPolicyGradient(trainer, drawn, [[0]], [1]));
  invalid("bad-argument", undefined, () => losses.clippedPolicyGradient(trainer, drawn, [greedy.logProbs], []));
}

function theTopKAgreesWithLogProbs() {
  using trainer = Trainer.open(config);
  const { tokens } = first(batch);
  const scores = first(trainer.scoreTokens([tokens], { topK: 3, temperature: 2 }));
  /** @type {(cut: number, completion: readonly number[]) => number[]} */
  const plain = (cut, completion) =>
    first(trainer.logProbs([Example.fromCompletion(tokens.slice(0, cut), completion)], { temperature: 2 }));
  plain(1, tokens.slice(1)).forEach((logProb, at) => near(scores.logProbs[at], logProb, 1e-5));
  const top = scores.topTokens[5] ?? [];
  equal([scores.topTokens.length, top.length], [tokens.length, 3]);
  top.forEach((id, rank) => near(scores.topLogProbs[5]?.[rank], plain(5, [id])[5], 1e-5));
  equal(first(trainer.sample([tokens.slice(0, 5)], { maxNewTokens: 1, temperature: 0 })).tokens, [top[0]]);

  const withoutTop = first(trainer.scoreTokens([tokens]));
  invalid("bad-argument", undefined, () => SoftExample.fromTeacher(first(batch), withoutTop));
  invalid("bad-argument", undefined, () => SoftExample.fromTeacher(Example.fromCompletion([1], [2]), scores));
}

function softTargetsMatchPyTorch() {
  using trainer = Trainer.open(config);
  // Each token is its own target twice, so the loss is plain cross-entropy.
  const soft = batch.map(({ tokens, weights }) => ({
    tokens,
    targets: tokens.map((id) => [id, id]),
    weights: weights.map((weight) => [weight, 3 * weight]),
  }));
  near(losses.softCrossEntropy(trainer, soft), expected.lora.loss, 1e-5);
  near(trainer.optimStep(0), expected.lora.grad_norm, 1e-4);
  const ragged = { tokens: [1, 2], targets: [[1, 1], [2]], weights: [[0, 0], [1]] };
  invalid("bad-argument", 1, () => trainer.scoreTargets([first(soft), ragged]));
}

function aTeacherGivesAStudentItsTargets() {
  using trainer = Trainer.open(config);
  const example = first(batch);
  const teacher = first(trainer.scoreTokens([example.tokens], { topK: 4, policy: "base" }));
  const soft = SoftExample.fromTeacher(example, teacher);
  example.weights.forEach((weight, at) => near(sum(soft.weights[at] ?? []), weight, 1e-9));
  const probabilities = teacher.topLogProbs.at(-1)?.map(Math.exp) ?? [];
  near(soft.weights.at(-1)?.[0], first(probabilities) / sum(probabilities), 1e-9);

  equal(first(trainer.scoreTargets([soft], { policy: "base" }))[1], [0, 0, 0, 0]);
  const everywhere = trainer.scoreTargets([soft], { policy: "base", allPositions: true }).flat(2);
  teacher.topLogProbs.flat().forEach((logProb, at) => near(everywhere[at], logProb, 1e-5));
  const before = losses.softCrossEntropy(trainer, [soft]);
  trainer.optimStep(1e-3);
  assert(losses.softCrossEntropy(trainer, [soft]) < before, "the student did not learn");
}

function theHostsDpoMatchesPyTorch() {
  using trainer = Trainer.open(config);
  const report = trainer.dpo(pairs, { reference: "base" });
  near(report.loss, expected.dpo.loss, 1e-5);
  near(trainer.optimStep(0), expected.dpo.grad_norm, 1e-4);
  near(sum(report.logProbs[2] ?? []), expected.dpo.policy_log_probs[1][0], 1e-3);
  equal(report.metrics["rewards/accuracies"], 0);

  /** @type {(options: fthost.PreferenceOptions) => number} */
  const loss = (options) => trainer.dpo(pairs, { ...options, forwardOnly: true }).loss;
  const referenceLogProbs = losses.pairLogProbs(trainer, pairs, { policy: "base" });
  near(loss({ referenceLogProbs, reduction: "sum" }), 2 * expected.dpo.loss, 1e-4);
  // Against the policy itself every margin is zero, which gives each loss a known value.
  near(loss({ prefLoss: "ipo", prefBeta: 0.25 }), 4, 1e-4);
  near(loss({ prefLoss: "simpo", prefBeta: 1e-9, simpoGamma: 2 }), Math.log1p(Math.exp(2)), 1e-4);
  assert(loss({ prefFtx: 1 }) > Math.LN2 + 1, "prefFtx changed nothing");
  assert(loss({ reference: "base", dpoLabelSmoothing: 0.4 }) < expected.dpo.loss - 0.1, "nothing was smoothed");
  equal(trainer.optimStep(0), 0);
  invalid("bad-argument", undefined, () => loss({ referenceLogProbs: [] }));
  invalid("bad-argument", 1, () => loss({ referenceLogProbs: [first(referenceLogProbs), [0, NaN]] }));
}

function theHostsPolicyGradientClipsEachSide() {
  using trainer = Trainer.open(config);
  const prompt = expected.greedy.prompt_ids;
  const completion = first(trainer.sample([prompt], { maxNewTokens: 8, seed: 1 }));
  losses.crossEntropy(trainer, [Example.fromCompletion(prompt, completion.tokens)]);
  const norm = trainer.optimStep(0);
  for (const { ratio, advantage, loss, slope } of [
    { ratio: 1, advantage: 2, loss: -2, slope: 2 },
    { ratio: 2, advantage: 1, loss: -1.3, slope: 0 },
    { ratio: 0.5, advantage: -1, loss: 0.9, slope: 0 },
  ]) {
    const rollout = Rollout.fromSample(prompt, completion, advantage);
    const oldLogProbs = rollout.oldLogProbs.map((old) => old - Math.log(ratio));
    const report = trainer.policyGradient([{ ...rollout, oldLogProbs }], { clipLow: 0.1, clipHigh: 0.3 });
    near(report.loss, loss, 1e-3);
    near(report.metrics.mean_ratio, ratio, 1e-3);
    near(trainer.optimStep(0) / norm, slope, 1e-3);
  }
}

function onePassEqualsTwo() {
  /** @type {(example: Example) => Example} */
  const halved = ({ tokens, weights }) => ({ tokens, weights: weights.map((weight) => weight / 2) });
  /** @type {losses.Pair[]} */
  const uneven = pairs.map(([chosen, rejected]) => [halved(chosen), rejected]);
  const examples = [halved(first(batch)), ...batch.slice(1, 2)];
  const old = examples.map(({ weights }) => weights.filter(Boolean).map(() => -6));

  // The second dropout is too small to drop anything, but it makes the SDK's losses take two passes.
  const [one = [], two = []] = [0, 1e-12].map((lora_dropout) => {
    using trainer = Trainer.open({ ...newAdapter, lora_dropout });
    let hasScored = false;
    trainer.logProbs = (...given) => {
      hasScored = true;
      return Trainer.prototype.logProbs.apply(trainer, given);
    };
    const { loss, accuracy } = losses.dpo(trainer, uneven, { referenceMargins: [-100, 100], beta: 0.02 });
    const results = [loss, accuracy, trainer.optimStep(0)];
    results.push(losses.clippedPolicyGradient(trainer, examples, old, [1, -0.5], { clip: 0.3 }), trainer.optimStep(0));
    equal(hasScored, lora_dropout > 0);
    return results;
  });
  one.forEach((result, at) => near(result / (two[at] ?? NaN), 1, 1e-5));
}

function aSnapshotStaysFrozen() {
  using trainer = Trainer.open(config);
  const train = () => [losses.crossEntropy(trainer, batch), trainer.optimStep(1e-2)];
  /** @type {(policy: string) => string} */
  const behaviour = (policy) => {
    const drawn = trainer.sample([first(batch).tokens], { maxNewTokens: 4, seed: 1, policy });
    return JSON.stringify([drawn, trainer.logProbs(batch, { policy })]);
  };
  train();
  trainer.snapshot("old");
  const before = behaviour("current");
  near(trainer.dpo(pairs, { reference: "old", forwardOnly: true }).loss, Math.LN2, 1e-5);
  train();
  equal([behaviour("old") === before, behaviour("current") === before, trainer.snapshots()], [true, false, ["old"]]);
  trainer.dropSnapshot("old");
  invalid("bad-argument", undefined, () => behaviour("old"));
}

function theLogTakesTextsAndMetrics() {
  using trainer = Trainer.open({ ...config, output_dir: "saves/texts" });
  const texts = { prompt: 'Say "hi".', answers: ["hi\n", "你好"], word: "inf" };
  trainer.log({ ...trainer.dpo(pairs).metrics, ...texts });
  const entry = JSON.parse(readTextFile("saves/texts/trainer_log.jsonl"));
  equal([entry.prompt, entry.answers, entry["logps/chosen"] < 0], [texts.prompt, texts.answers, true]);
  equal(entry.word, texts.word);
}

/** @type {(stage: string, rows: object[]) => fthost.Config} */
function stageConfig(stage, rows) {
  writeTextFile(`saves/${stage}.json`, JSON.stringify(rows));
  return { ...newAdapter, stage, dataset_dir: "saves", dataset: `${stage}.json` };
}

function ktoRowsHaveLabels() {
  const rows = [true, false].map((label) => ({ prompt: "Name a colour.", completion: "Green.", label }));
  using trainer = Trainer.open(stageConfig("kto", rows));
  const labels = trainer.examples().map(({ label }) => label);
  equal([labels, "label" in trainer.encodeChat([{ role: "user", content: "Hi" }])], [[true, false], false]);
}

function aTrainedRewardModelScoresReplies() {
  const rm = stageConfig("rm", [{ prompt: "Name a colour.", chosen: "Green.", rejected: "Seven." }]);
  const { metrics, evalLoss } = runExp({ ...rm, output_dir: "saves/rm", eval_dataset: "rm.json", do_eval: true });
  equal([metrics.eval_accuracy, metrics.eval_loss], [1, evalLoss]);
  using judge = Trainer.open({ ...rm, adapter_name_or_path: "saves/rm", do_train: false });
  const row = first(judge.examples());
  const [chosen = NaN, rejected = NaN] = judge.rewards([row.tokens, row.rejected?.tokens ?? []]);
  near(Math.log1p(Math.exp(rejected - chosen)), evalLoss, 1e-5);
}

function badArgumentsAreNamed() {
  using trainer = Trainer.open(config);
  const good = Example.fromCompletion([5], [6]);
  for (const id of [-1, 1.5, 2 ** 32 + 6, NaN, trainer.info().vocabSize]) {
    invalid("bad-argument", 1, () => trainer.logProbs([good, Example.fromCompletion([5], [id])]));
    invalid("bad-argument", 1, () => trainer.sample([[5], [id]]));
    invalid("bad-argument", 0, () => trainer.decode([id]));
  }
  invalid("bad-argument", 1, () => losses.crossEntropy(trainer, [good, { ...good, weights: [0, NaN] }]));
  invalid("bad-argument", undefined, () => losses.crossEntropy(trainer, [{ ...good, weights: [0, 0] }]));
  invalid("bad-argument", undefined, () => trainer.sample([[5]], { temperature: NaN }));
  invalid("bad-argument", undefined, () => trainer.log({ loss: Infinity }));
  invalid("bad-argument", undefined, () => trainer.examples("train", -1));
  // @ts-expect-error: plain JavaScript can misspell an option.
  invalid("bad-argument", undefined, () => trainer.optimStep(0.1, { weight_decay: 0 }));
  trainer.close();
  invalid("closed", undefined, () => trainer.info());
}

for (const check of [
  filesStayInsideTheirGrants,
  runExpMatchesLlamaFactory,
  refusalsHaveTheirClasses,
  runsAreWatchedStoppedAndClosed,
  textIsEncoded,
  crossEntropyAndAdamWMatchPyTorch,
  dpoMatchesPyTorch,
  samplesFeedThePolicyGradient,
  theTopKAgreesWithLogProbs,
  softTargetsMatchPyTorch,
  aTeacherGivesAStudentItsTargets,
  theHostsDpoMatchesPyTorch,
  theHostsPolicyGradientClipsEachSide,
  onePassEqualsTwo,
  aSnapshotStaysFrozen,
  theLogTakesTextsAndMetrics,
  badArgumentsAreNamed,
  ktoRowsHaveLabels,
  aTrainedRewardModelScoresReplies,
]) {
  check();
  assert(budget().heldBytes === 0, `${check.name} left memory held`);
  await new Promise((resolve) => setTimeout(resolve));
}
console.log("ok");
