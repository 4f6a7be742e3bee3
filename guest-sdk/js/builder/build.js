#!/usr/bin/env node
// Turns a module into a component, and lists what it was made from for make.

import { spawnSync } from "node:child_process";
import { cpSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

import { bundle } from "./bundle.js";

const sdk = fileURLToPath(new URL("..", import.meta.url));
const jcoRoot = fileURLToPath(new URL("..", import.meta.resolve("@bytecodealliance/jco")));
const generated = join(sdk, "generated");

/** @param {string[]} words */
function node(...words) {
  const { status } = spawnSync(process.execPath, words, { stdio: ["ignore", "ignore", "inherit"] });
  if (status !== 0) process.exit(1);
}

/** Lays our world beside the packages that it names. jco carries WASI's. */
function gatherWit() {
  const wit = join(generated, "wit");
  rmSync(wit, { recursive: true, force: true });
  cpSync(join(sdk, "guest.wit"), join(wit, "guest.wit"));
  cpSync(join(sdk, "wit"), join(wit, "deps/train"), { recursive: true, dereference: true });
  cpSync(join(jcoRoot, "lib/wit/builtin/0.2.12"), join(wit, "deps"), { recursive: true });
  return wit;
}

/**
 * The empty rules let make go on when an input has been deleted.
 * @param {string} target
 * @param {string[]} inputs
 */
function makeRules(target, inputs) {
  const names = inputs.map((path) => path.replaceAll(/[ #]/g, "\\$&").replaceAll("$", "$$$$")).join(" ");
  return `${target}: ${names}\n${names}:\n`;
}

const [main, output] = process.argv.slice(2);
if (main === undefined || output === undefined) {
  console.error("usage: fthost-build MAIN.js OUTPUT.wasm");
  process.exit(2);
}

const { code, inputs } = await bundle(main, generated).catch((error) => {
  // esbuild has already printed what is wrong with the sources.
  if ("errors" in error) process.exit(1);
  throw error;
});
const [jco, script] = [join(jcoRoot, "dist/jco.js"), join(generated, "bundle.js")];
const patch = new URL("free-arguments.js", import.meta.url).href;

const wit = gatherWit();
writeFileSync(script, code);
writeFileSync(join(generated, "inputs.mk"), makeRules(output, inputs));
node(jco, "guest-types", wit, "--name", "guest", "--out-dir", join(generated, "types"));
node("--import", patch, jco, "componentize", script, "--wit", wit, "--out", output, "--disable", "http", "fetch-event");
