import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { build, transform } from "esbuild";

/** @satisfies {import("esbuild").BuildOptions} */
const BUNDLING = {
  bundle: true,
  format: "esm",
  external: ["fthost:*", "wasi:*"],
  supported: { using: false },
  sourcemap: "inline",
  sourcesContent: false,
  metafile: true,
};

/**
 * Joins `main`, its imports and the SDK's runtime into one script. esbuild cannot do that in fewer passes.
 * @param {string} main
 * @param {string} scratch A folder for the first pass's result.
 */
export async function bundle(main, scratch) {
  // `using` is lowered first: once `main` is in a function, a top-level one is hidden from its hoisted functions.
  const program = resolve(scratch, "program.js");
  const { metafile } = await build({ ...BUNDLING, entryPoints: [main], outfile: program });

  // The runtime imports it dynamically, so it becomes an async function, and no top-level await is left.
  const start = fileURLToPath(new URL("../src/runtime/start.ts", import.meta.url));
  const joined = await build({ ...BUNDLING, entryPoints: [start], alias: { "fthost-main": program }, write: false });

  // Native async functions would bypass the global `Promise`, by which src/runtime/rejections.ts sees failures.
  const { code, map } = await transform(joined.outputFiles.map((file) => file.text).join(""), {
    supported: { "async-await": false },
    sourcemap: true,
    sourcesContent: false,
    sourcefile: "bundle.js",
  });

  // Not every input is a file: a package may replace a module of Node's with an empty one.
  const inputs = Object.keys(metafile.inputs).filter((path) => existsSync(path));
  return { code: `${code}\nconst FTHOST_SOURCE_MAP = ${JSON.stringify(map)};\n`, inputs };
}
