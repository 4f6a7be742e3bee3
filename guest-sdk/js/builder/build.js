#!/usr/bin/env node
// Turns a module into a component, and lists what it was made from for make.

import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { bundle } from "./bundle.js";
import { jco, prepareContract } from "./contract.js";

/**
 * The empty rules let make go on when an input has been deleted.
 * @param {string} target
 * @param {string[]} inputs
 */
function makeRules(target, inputs) {
  const names = inputs.map((path) => path.replaceAll(/[ #]/g, "\\$&").replaceAll("$", "$$$$")).join(" ");
  return `${target}: ${names}\n${names}:\n`;
}

const [main, output, rules] = process.argv.slice(2);
if (main === undefined || output === undefined) {
  console.error("usage: fthost-build MAIN.js OUTPUT.wasm [RULES.mk]");
  process.exit(2);
}

const scratch = mkdtempSync(join(tmpdir(), "fthost-build-"));
process.on("exit", () => rmSync(scratch, { recursive: true }));

const { code, inputs } = await bundle(main, scratch).catch((error) => {
  // esbuild has already printed what is wrong with the sources.
  if ("errors" in error) process.exit(1);
  throw error;
});
const [wit, script] = [prepareContract(), join(scratch, "bundle.js")];
const patch = new URL("free-arguments.js", import.meta.url).href;

writeFileSync(script, code);
if (rules !== undefined) writeFileSync(rules, makeRules(output, inputs));
jco(["componentize", script, "--wit", wit, "--out", output, "--disable", "http", "fetch-event"], ["--import", patch]);
