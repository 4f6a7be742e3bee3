// ComponentizeJS frees the arguments of host calls only when the exported function returns, and an experiment is one
// long call: every batch would stay in the guest's memory. Loaded before jco, this amends the generated bindings.

const ANCHOR = "delete globalThis.$bindings;";

// The bindings call `$realloc` for arguments, and `$dealloc` only for results, by when the host has read the arguments.
const AMENDMENT = `{
  const [allocate, free, pending] = [$realloc, $dealloc, []];
  $realloc = (old, oldSize, align, size) => {
    if (size === 0) return align;
    pending.push(allocate(old, oldSize, align, size));
    return pending.at(-1);
  };
  $dealloc = (...block) => {
    while (pending.length > 0) free(pending.pop());
    free(...block);
  };
}`;

const componentize = import.meta.resolve("@bytecodealliance/componentize-js");
/** @type {{ splicer: { spliceBindings(...parameters: unknown[]): { jsBindings: string } } }} */
const { splicer } = await import(new URL("../lib/spidermonkey-embedding-splicer.js", componentize).href);
const { spliceBindings } = splicer;

splicer.spliceBindings = (...parameters) => {
  const spliced = spliceBindings(...parameters);
  if (!spliced.jsBindings.includes(ANCHOR)) {
    throw new Error("componentize-js is not the version that the SDK's package.json names");
  }
  return { ...spliced, jsBindings: spliced.jsBindings.replace(ANCHOR, () => ANCHOR + AMENDMENT) };
};
