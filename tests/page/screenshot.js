// Takes the picture for the docs: three tenants train the reference model on one processor.

import assert from "node:assert/strict";
import { stat } from "node:fs/promises";

import { launch, openTab, signIn } from "./browser.js";
import { ENDLESS, Lab, until } from "./lab.js";

const path = process.argv[2];
const [lab, browser] = [await Lab.open("--host-memory", "768MiB"), await launch()];
try {
  const vision = await lab.tenant("vision", "512MiB", "--sees-names");
  const [nlp, speech] = [await lab.tenant("nlp", "384MiB"), await lab.tenant("speech", "256MiB")];
  const reaches = (tenant, id, step) =>
    until(`job ${id} is at step ${step}`, async () => (await tenant.job(id)).activity.step >= step);
  const train = async (tenant, name, memory, step, ...settings) => {
    const id = await tenant.train(name, "--memory", memory, "logging_steps=10", ...settings);
    await reaches(tenant, id, step);
    return id;
  };

  const first = await train(nlp, "summaries", "256MiB", 1000, ENDLESS);
  await train(vision, "captions-baseline", "192MiB", 1500, "max_steps=1500");
  const hasty = await train(vision, "captions-lr-3e-2", "320MiB", 1200, ENDLESS, "learning_rate=3e-2");
  await train(speech, "transcripts", "192MiB", 900, ENDLESS);
  await vision.fthost("cancel", hasty);
  await nlp.fthost("cancel", first);
  await train(nlp, "summaries", "384MiB", 800, ENDLESS);

  const { page, faults } = await openTab(browser, `${lab.url}/`, vision.token);
  await signIn(page, vision.token);
  const noisy = ["per_device_train_batch_size=1", "gradient_accumulation_steps=2", "logging_steps=5"];
  const evaluated = ["eval_dataset=tiny", "eval_strategy=steps", "eval_steps=200"];
  const settings = ["max_steps=5000", "learning_rate=1e-4", ...noisy, ...evaluated];
  const shown = await vision.train("captions-lr-1e-4", "--memory", "320MiB", ...settings);
  await vision.train("captions-lr-3e-4", "--memory", "192MiB", "learning_rate=3e-4");
  await nlp.train("summaries-long", ENDLESS);
  await page.getByRole("button", { name: "captions-lr-1e-4" }).click();
  await reaches(vision, shown, 2400);
  await page.mouse.move(0, 0);
  await page.locator("#curves-legend", { hasText: "eval_loss" }).waitFor();
  await page.screenshot({ path, fullPage: true });
  assert.deepEqual(faults, []);
  assert.ok((await stat(path)).size < 200_000, "the picture is too large for the repository");
} finally {
  await browser.close();
  await lab.close();
}
