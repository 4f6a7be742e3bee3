// What jco makes of the contract. A package holds it ready, and a copy of the sources makes it at each build.

import { spawnSync } from "node:child_process";
import { cpSync, existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const sdk = fileURLToPath(new URL("..", import.meta.url));
const jcoRoot = fileURLToPath(new URL("..", import.meta.resolve("@bytecodealliance/jco")));

/**
 * Runs jco, and ends this process if it fails.
 * @param {string[]} words
 * @param {string[]} nodeOptions
 */
export function jco(words, nodeOptions = []) {
  const command = [...nodeOptions, join(jcoRoot, "dist/jco.js"), ...words];
  const { status } = spawnSync(process.execPath, command, { stdio: ["ignore", "ignore", "inherit"] });
  if (status !== 0) process.exit(1);
}

/** Lays our world beside the packages that it names, writes its types, and returns its folder. jco carries WASI's. */
export function prepareContract() {
  const wit = join(sdk, "generated/wit");
  if (!existsSync(join(sdk, "guest.wit"))) return wit;
  rmSync(wit, { recursive: true, force: true });
  cpSync(join(sdk, "guest.wit"), join(wit, "guest.wit"));
  cpSync(join(sdk, "wit"), join(wit, "deps/train"), { recursive: true, dereference: true });
  cpSync(join(jcoRoot, "lib/wit/builtin/0.2.12"), join(wit, "deps"), { recursive: true });
  jco(["guest-types", wit, "--name", "guest", "--out-dir", join(sdk, "generated/types")]);
  return wit;
}
