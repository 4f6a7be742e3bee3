// `run` installs the packages outside the tree, where `import` does not look.

import { createRequire } from "node:module";
import { join } from "node:path";

const require = createRequire(join(process.env.PACKAGES, "package.json"));

export const { chromium } = require("playwright-core");
export const wabt = await require("wabt")();
