// The page as a tenant uses it, against a real server. `run` starts this.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { after, test } from "node:test";

import { launch, openTab, signIn } from "./browser.js";
import { ENDLESS, Lab, until } from "./lab.js";
import { wabt } from "./packages.js";

const MARKUP = `<img src=x onerror="console.error(1)"><b>bold</b>`;

const browser = await launch();
after(() => browser.close());

/**
 * A test with a server, the tenant `vision` and a tab of its own. Chromium logs each refused or failed request as an
 * error; `refusals` matches those that the test brings about.
 */
function scenario(name, { refusals = /^$/, caps = [], signedIn = true }, body) {
  test(name, async (context) => {
    const lab = await Lab.open();
    context.after(() => lab.close());
    const vision = await lab.tenant("vision", "256MiB", ...caps);
    const { page, faults } = await openTab(browser, `${lab.url}/`, vision.token);
    try {
      if (signedIn) await signIn(page, vision.token);
      await body({ lab, vision, page, context });
      assert.deepEqual(faults.filter((fault) => !refusals.test(fault)), []);
    } catch (error) {
      context.diagnostic([...faults, await page.locator("body").innerText()].join("\n").slice(0, 4000));
      throw error;
    } finally {
      await page.context().close();
    }
  });
}

const sees = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
const press = (page, name) => page.getByRole("button", { name, exact: true }).press("Enter");
const file = (name, content) => ({ name, mimeType: "application/octet-stream", buffer: Buffer.from(content) });

async function confirm(page, name) {
  await press(page, name);
  await page.locator("#agree").press("Enter");
}

async function submit(page, program, fields = {}) {
  if (!(await page.locator("#submission").isVisible())) await press(page, "New job");
  await sees(page, "#readable", "current folder");
  await page.getByLabel("Program").setInputFiles(program);
  for (const [label, value] of Object.entries(fields)) await page.locator("#submit").getByLabel(label).fill(value);
  await press(page, "Submit");
}

async function download(page, name) {
  const [saved] = await Promise.all([page.waitForEvent("download"), press(page, name)]);
  return { name: saved.suggestedFilename(), path: await saved.path() };
}

/** Waits until the page has been refreshed from start to end. */
async function refreshed(page) {
  await page.waitForResponse("**/v1/status");
  await page.waitForResponse("**/v1/status");
}

/** A guest that prints its arguments so many times, each followed by a NUL. */
function echo(times) {
  const text = `(module
    (import "wasi_snapshot_preview1" "args_sizes_get" (func $sizes (param i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "args_get" (func $arguments (param i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
    (memory (export "memory") 1)
    (func (export "_start") (local $done i32)
      (drop (call $sizes (i32.const 8) (i32.const 4)))
      (drop (call $arguments (i32.const 16) (i32.const 1024)))
      (i32.store (i32.const 0) (i32.const 1024))
      (loop $again
        (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
        (br_if $again (i32.ne (local.tee $done (i32.add (local.get $done) (i32.const 1))) (i32.const ${times}))))))`;
  return file("echo.wasm", wabt.parseWat("echo.wat", text).toBinary({}).buffer);
}

scenario("only a valid token signs in", { signedIn: false, refusals: /status of 401/ }, async (scene) => {
  const { lab, vision, page } = scene;
  await signIn(page, "wrong");
  await sees(page, "[role=alert]", "does not know this token");
  await signIn(page, vision.token);
  await sees(page, "#tenant", "vision");
  await page.reload();
  await sees(page, "#tenant", "vision");

  const rotated = await lab.operator("rotate", "vision");
  await sees(page, "[role=alert]", "no longer valid");
  await signIn(page, rotated);
  await press(page, "Sign out");
  await page.getByLabel("Token").waitFor();
  assert.ok(!(await page.evaluate(() => JSON.stringify([sessionStorage, localStorage]))).includes(rotated));
  assert.doesNotMatch(await page.content(), /vision/);
});

scenario("a live run is watched and cancelled", {}, async ({ vision, page }) => {
  const id = await vision.train("endless", ENDLESS);
  await sees(page, "#job-state", "running");
  await sees(page, "#curves-legend", "loss");
  const look = async () => [
    await page.locator("#curves-chart polyline").getAttribute("points"),
    await page.locator("#stderr").textContent(),
    await page.locator("#job-facts div", { hasText: "Step" }).textContent(),
  ];
  const before = await look();
  await until("the curve and the log grow", async () => (await look()).every((now, index) => now !== before[index]));
  await sees(page, "#job-memory", /Planned[\d.]+ MiB\s*Measured[\d.]+ MiB\s*Budget256 MiB/);

  await vision.train("second", ENDLESS);
  await sees(page, "#jobs li", /second\s*queued.*256 MiB/);
  await confirm(page, "Cancel job");
  await sees(page, "#job-state", "cancelled");
  assert.equal((await vision.job(id)).state, "cancelled");
  await sees(page, "#jobs li", /second\s*running/);
});

scenario("a config is submitted, and its result downloaded", { refusals: /status of (422|404)/ }, async (scene) => {
  const { lab, page } = scene;
  const config = join(lab.work, "train.yaml");
  await submit(page, config, { Memory: "plenty" });
  await sees(page, "#submit-problem", "is not a size");
  await submit(page, config, { Memory: "1MiB" });
  await sees(page, "#submit-problem", /1 MiB/);
  await submit(page, config, { Memory: "200MiB" });
  await sees(page, "#job-state", "succeeded");
  await sees(page, "#job-memory", "200 MiB");

  const saved = await download(page, "Download results");
  assert.match(saved.name, /^\d+\.tar$/);
  assert.match(execFileSync("tar", ["tf", saved.path], { encoding: "utf8" }), /output\/adapter_model\.safetensors/);
  await confirm(page, "Remove job");
  await sees(page, "#no-jobs", "No jobs");
  await sees(page, "#no-job", "Select a job");
});

scenario("names, logs and figures stay text", {}, async ({ page }) => {
  const points = Array.from({ length: 300 }, (_, run) => [1, 2, 3, 2].map((step) => ({ run, step, [MARKUP]: step })));
  const curves = Buffer.from(`{"half a line\n${points.flat().map((point) => `${JSON.stringify(point)}\n`).join("")}`);
  await page.route("**/logs/curves?*", (route) => {
    const body = curves.subarray(Number(new URL(route.request().url()).searchParams.get("offset")));
    return route.fulfill({ body, headers: { "fthost-offset": `${curves.length}`, "fthost-size": `${curves.length}` } });
  });
  await submit(page, echo(1), { Name: `${MARKUP}\u202e`, Arguments: `'${MARKUP}' \u001b[2J` });
  await sees(page, "#job-state", "succeeded");
  await sees(page, "#stdout", `${MARKUP}\\u{0}\\u{1b}[2J`);
  for (const place of ["#job-name", "#jobs"]) await sees(page, place, `${MARKUP}\\u{202e}`);
  await sees(page, "#curves-legend", `run 299 ${MARKUP}`);
  assert.equal(await page.locator("#curves-chart polyline").count(), 300);
  await page.locator("#run").selectOption("run 7");
  assert.equal(await page.locator("#curves-legend").textContent(), `run 7 ${MARKUP}2`);

  await page.locator("#chosen-files").setInputFiles(file("<b>bold\t.txt", "text"));
  await sees(page, "#entries", "<b>bold\\u{9}.txt");
  assert.equal(await page.locator("main b, #desk main img").count(), 0);
});

scenario("only the end of a flood is shown", {}, async ({ page }) => {
  await submit(page, echo(5000), { Arguments: "x".repeat(1000) });
  await sees(page, "#job-state", "succeeded");
  await sees(page, "#logs", /the end of 4\.\d+ MiB/);
  assert.ok((await page.locator("#stdout").textContent()).length < 200_000);
});

scenario("another tenant is seen only as totals", {}, async ({ lab, page }) => {
  const other = await lab.tenant("speech", "300MiB");
  for (const name of ["secret-one", "secret-two"]) await other.train(name, ENDLESS);
  await sees(page, "#others-totals", "1 running, 1 queued");
  await sees(page, "#devices li", /all others\s*300 MiB/);
  assert.doesNotMatch(await page.content(), /speech|secret/);

  await lab.operator("set", "vision", "--sees-names");
  await sees(page, "#devices li", /speech\s*300 MiB/);
  assert.doesNotMatch(await page.content(), /secret/);
});

scenario("files go up, come down and are removed", { caps: ["--disk", "8MiB"] }, async ({ page }) => {
  await press(page, "data/");
  await sees(page, "#entries", "tiny.json");
  await page.locator("#chosen-files").setInputFiles({ ...file("a & b#.tar", "rows"), mimeType: "application/x-tar" });
  const saved = await download(page, "Download a & b#.tar");
  assert.deepEqual([saved.name, await readFile(saved.path, "utf8")], ["a & b#.tar", "rows"]);
  await confirm(page, "Remove a & b#.tar");
  await page.locator("#entries li", { hasText: "a & b" }).waitFor({ state: "detached" });

  await page.locator("#chosen-files").setInputFiles(file("large", Buffer.alloc(9 << 20)));
  await sees(page, "#folder-problem", "disk quota");
  await sees(page, "#disk", "of 8 MiB");
});

scenario("older jobs are shown on request", { caps: ["--running", "0"] }, async ({ vision, page }) => {
  await vision.train("waiting");
  for (let index = 1; index <= 22; index++) await vision.fthost("cancel", await vision.train(`ended-${index}`));
  await sees(page, "#jobs li", /ended-22\s*cancelled/);
  assert.equal(await page.locator("#jobs li").count(), 21);
  await press(page, "Older");
  await sees(page, "#jobs button", /^ended-1$/);
  assert.deepEqual(await page.locator("#jobs button").allTextContents(), ["waiting", "ended-2", "ended-1"]);
  await press(page, "Newer");
  await sees(page, "#jobs button", "ended-22");
});

scenario("a refresh keeps focus, scroll and selection", {}, async ({ vision, page }) => {
  await vision.train("endless", ENDLESS);
  const log = page.locator("#stderr");
  await log.evaluate((node) => (node.style.maxHeight = "30px"));
  await until("the log scrolls", () => log.evaluate((node) => node.scrollHeight > 70));
  await page.getByRole("button", { name: "endless" }).focus();
  await log.evaluate((node) => {
    node.scrollTop = 5;
    getSelection().setBaseAndExtent(node.firstChild, 0, node.firstChild, 4);
  });
  const look = () => log.evaluate((node) => [document.activeElement.textContent, node.scrollTop, `${getSelection()}`]);
  const before = await look();
  const text = await log.textContent();
  await until("the log grows", async () => (await log.textContent()) !== text);
  await refreshed(page);
  assert.deepEqual(await look(), before);
  assert.deepEqual([before[0], before[1], before[2].length], ["endless", 5, 4]);
});

scenario("the page outlasts a restart of the server", { refusals: /net::ERR_/ }, async ({ lab, vision, page }) => {
  await vision.train("endless", ENDLESS);
  await sees(page, "#curves-legend", "loss");
  await lab.stop();
  await sees(page, "#connection", "Trying again");
  await lab.start();
  await sees(page, "#job-facts", /Starts\s*2/);
  await page.locator("#connection").waitFor({ state: "hidden" });
});

scenario("it works on a phone, under a proxy's prefix", { signedIn: false }, async ({ lab, vision, context }) => {
  const proxy = createServer((asked, answer) => {
    const { method, headers, url } = asked;
    const onward = request(lab.url + url.replace(/^\/lab/, ""), { method, headers }, (given) =>
      given.pipe(answer.writeHead(given.statusCode, given.headers)),
    );
    asked.pipe(onward).on("error", () => answer.destroy());
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const phone = { viewport: { width: 360, height: 740 }, colorScheme: "dark" };
  const { page, faults } = await openTab(browser, `http://127.0.0.1:${proxy.address().port}/lab/`, vision.token, phone);
  context.after(() => page.context().close().then(() => proxy.close()));

  await signIn(page, vision.token);
  await submit(page, join(lab.work, "train.yaml"), { Name: "long".repeat(50) });
  await sees(page, "#job-state", "succeeded");
  await sees(page, "#curves-legend", "loss");
  await download(page, "Download results");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  assert.deepEqual(faults, []);
});
