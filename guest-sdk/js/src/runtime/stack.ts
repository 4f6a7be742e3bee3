import { originalPositionFor, TraceMap } from "@jridgewell/trace-mapping";

const FRAME = /^(?<name>.*)@.*bundle\.js:(?<line>\d+):(?<column>\d+)$/;
/** Frames that only show how the SDK starts the user's module and raises errors. */
const PLUMBING = /(^|\/)(sdk|fthost)\/src\/(runtime\/|errors\.ts)/;
const MAX_FRAMES = 30;

/** The frames of the bundle, at their places in the sources. */
function frames(stack: string): string[] {
  const map = new TraceMap(FTHOST_SOURCE_MAP);
  return stack.split("\n").flatMap((frame) => {
    const { name = "", line, column } = FRAME.exec(frame)?.groups ?? {};
    if (line === undefined) return [];
    const found = originalPositionFor(map, { line: Number(line), column: Math.max(Number(column) - 1, 0) });
    if (found.source === null || PLUMBING.test(found.source)) return [];
    const place = `${decodeURI(found.source)}:${found.line}:${found.column + 1}`;
    // The engine makes up names such as `outer/<` for anonymous functions.
    return [/^[\w$#]+$/.test(name) ? `    at ${name} (${place})` : `    at ${place}`];
  });
}

/** Unlike `instanceof`, it holds for errors of the bindings, which live in another realm. */
function isError(thrown: unknown): thrown is Error {
  return typeof thrown === "object" && thrown !== null && "message" in thrown && "stack" in thrown;
}

function shown(value: unknown): string {
  try {
    return typeof value === "object" ? JSON.stringify(value) : String(value);
  } catch {
    return "an object that JSON cannot show";
  }
}

/** What was thrown, where, and what caused it. */
export function describe(thrown: unknown, seen = new Set<unknown>()): string {
  if (!isError(thrown)) return shown(thrown);
  seen.add(thrown);
  const lines = [String(thrown), ...frames(thrown.stack ?? "").slice(0, MAX_FRAMES)];
  const causes: unknown[] = [thrown.cause];
  if (thrown instanceof SuppressedError) causes.push(thrown.error, thrown.suppressed);
  if (thrown instanceof AggregateError) causes.push(...thrown.errors);
  for (const cause of causes) {
    if (cause !== undefined && !seen.has(cause)) lines.push(`Caused by ${describe(cause, seen)}`);
  }
  return lines.join("\n");
}
