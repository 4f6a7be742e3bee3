// Fills generated/ for `npm pack`: the contract, whose link npm would leave out, and the declarations of src/.
// The tools go into a copy of this folder, since `fthost new` hands out whatever lies here.

import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const copy = mkdtempSync(join(tmpdir(), "fthost-pack-"));
process.on("exit", () => rmSync(copy, { recursive: true }));

/**
 * @param {string} program
 * @param {string[]} words
 */
function run(program, ...words) {
  // Stdout is npm's, for the package's name.
  execFileSync(program, words, { cwd: copy, stdio: ["ignore", 2, 2] });
}

cpSync(".", copy, { recursive: true, dereference: true, filter: (path) => !/^(node_modules|generated)$/.test(path) });
run("npm", "install", "--include=dev", "--no-dry-run", "--ignore-scripts", "--no-audit", "--no-fund");
run(process.execPath, "--eval", 'import("./builder/contract.js").then((contract) => contract.prepareContract())');
const declarations = ["--noEmit", "false", "--declaration", "--emitDeclarationOnly"];
run("node_modules/.bin/tsc", "--project", ".", ...declarations, "--rootDir", "src", "--outDir", "generated/api");

rmSync("generated", { recursive: true, force: true });
cpSync(join(copy, "generated"), "generated", { recursive: true });
