import { getDirectories } from "wasi:filesystem/preopens@0.2.12";
import type { Descriptor, ErrorCode } from "wasi:filesystem/types@0.2.12";

import { DeniedError, FailedError, type FthostError, InvalidError, payloadOf } from "./errors.ts";
import { toText } from "./lower.ts";

type Flag = "--dir" | "--write";

const CHUNK_BYTES = 1n << 20n;

/** An absolute path starts with the part `/`. */
function partsOf(path: string): string[] {
  const parts = path.split("/").filter((part) => part !== "" && part !== ".");
  return path.startsWith("/") ? ["/", ...parts] : parts;
}

/** The most specific first. */
const grants = getDirectories()
  .map(([folder, name]) => ({ folder, prefix: partsOf(name) }))
  .toSorted((a, b) => b.prefix.length - a.prefix.length);

/** The reasons are those that the host gives for a path in a config. */
function explain(path: string, code: ErrorCode, flag: Flag): FthostError {
  switch (code) {
    case "not-permitted":
    case "read-only":
      return new DeniedError(`${path}: is not granted; add \`${flag}\` with its folder`, { reason: "not-granted" });
    case "no-entry":
      return new InvalidError(`${path}: no such file or folder`, { reason: "not-found" });
    case "access":
    case "bad-descriptor":
    case "is-directory":
    case "not-directory":
    case "name-too-long":
    case "invalid":
      return new InvalidError(`${path}: cannot be used as a file (${code})`, { reason: "bad-file" });
    case "insufficient-space":
    case "quota":
    case "file-too-large":
      return new FailedError(`${path}: no room on the disk; free some space`, { reason: "disk-full" });
    default:
      return new FailedError(`${path}: ${code}`, { reason: "io" });
  }
}

/** Calls `work` with the granted folder that holds `path`, and the parts of the path inside it. */
function inGrant<T>(path: string, flag: Flag, work: (folder: Descriptor, parts: string[]) => T): T {
  const parts = partsOf(toText("path", path));
  const grant = grants.find(({ prefix }) => prefix.every((part, at) => part === parts[at]));
  if (grant === undefined) throw explain(path, "not-permitted", flag);
  try {
    return work(grant.folder, parts.slice(grant.prefix.length));
  } catch (thrown) {
    throw explain(path, payloadOf<ErrorCode>(thrown), flag);
  }
}

function createParents(folder: Descriptor, parts: string[]): void {
  for (let depth = 1; depth < parts.length; depth++) {
    try {
      folder.createDirectoryAt(parts.slice(0, depth).join("/"));
    } catch (thrown) {
      if (payloadOf<ErrorCode>(thrown) !== "exist") throw thrown;
    }
  }
}

/** Reads UTF-8 text from the current directory, or from a folder granted with `--dir`. */
export function readTextFile(path: string): string {
  const bytes = inGrant(path, "--dir", (folder, parts) => {
    using file = folder.openAt({ symlinkFollow: true }, parts.join("/") || ".", {}, { read: true });
    const contents = new Uint8Array(Number(file.stat().size));
    let filled = 0;
    for (let ended = false; !ended && filled < contents.length; ) {
      const [chunk, atEnd] = file.read(CHUNK_BYTES, BigInt(filled));
      const fitting = chunk.subarray(0, contents.length - filled);
      contents.set(fitting, filled);
      [filled, ended] = [filled + fitting.length, atEnd];
    }
    return contents.subarray(0, filled);
  });
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new InvalidError(`${path}: is not UTF-8 text`, { reason: "bad-file" });
  }
}

/** Writes under `saves/`, or in a folder granted with `--write`. It creates the folders that are missing. */
export function writeTextFile(path: string, text: string, { append = false }: { append?: boolean } = {}): void {
  const bytes = new TextEncoder().encode(toText("text", text));
  inGrant(path, "--write", (folder, parts) => {
    createParents(folder, parts);
    const how = { create: true, truncate: !append };
    using file = folder.openAt({ symlinkFollow: true }, parts.join("/") || ".", how, { write: true });
    const start = file.stat().size;
    for (let written = 0n; written < bytes.length; ) {
      written += file.write(bytes.subarray(Number(written), Number(written + CHUNK_BYTES)), start + written);
    }
  });
}
