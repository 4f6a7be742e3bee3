import { getArguments } from "wasi:cli/environment@0.2.12";
import { exitWithCode } from "wasi:cli/exit@0.2.12";

import { unexpected } from "./lower.ts";

/** What follows `--` on the command line of `fthost run`. */
export const args: readonly string[] = getArguments().slice(1);

/** Ends the experiment at once. No `finally` or `using` runs, but the host closes whatever is open. */
export function exit(code = 0): never {
  if (!Number.isInteger(code) || code < 0 || code > 255) throw unexpected("the exit code", code, "0 to 255");
  return exitWithCode(code) as never;
}
