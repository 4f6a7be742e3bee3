// Values as people read and write them.

// Controls, and the invisible characters that reorder or break text. Joiners stay: scripts and emoji need them.
const UNSEEN = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** @param {string} character */
const spell = (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`;

/** A user's text on one line, with nothing hidden. @param {string} text */
export const visible = (text) => text.replace(UNSEEN, spell);

/** The same, but with its lines and tabs. @param {string} text */
export const visibleLines = (text) =>
  text.replaceAll("\r\n", "\n").replace(UNSEEN, (found) => ("\n\t".includes(found) ? found : spell(found)));

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 2 : 1))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {number} value */
export const count = (value) => value.toLocaleString("en-US");

/** @param {number} value @param {number} digits */
export function figure(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  const plain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return plain ? String(rounded) : rounded.toExponential();
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [minutes, hours, days] = [Math.floor(whole / 60), Math.floor(whole / 3600), Math.floor(whole / 86400)];
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

const MOMENT = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "numeric", minute: "numeric" });

/** @param {number} seconds since 1970 */
export const moment = (seconds) => MOMENT.format(seconds * 1000);

/** As the command line reads it: `2GiB` counts in 1024s, and `2GB` in 1000s. @param {string} text */
export function parseSize(text) {
  const [, amount, prefix, binary] = /^(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?$/.exec(text.trim().toLowerCase()) ?? [];
  const bytes = Math.round(Number(amount) * (binary ? 1024 : 1000) ** (prefix ? "kmgt".indexOf(prefix) + 1 : 0));
  if (!Number.isSafeInteger(bytes)) throw new Error(`"${text}" is not a size; write it like 512MiB or 24GiB`);
  return bytes;
}

/** Splits at spaces outside single or double quotes. @param {string} text */
export function parseArguments(text) {
  const quoted = /"([^"]*)"|'([^']*)'/g;
  if (/["']/.test(text.replace(quoted, ""))) throw new Error("the arguments have a quote that is not closed");
  return (text.match(/(?:[^\s"']|"[^"]*"|'[^']*')+/g) ?? []).map((word) => word.replace(quoted, "$1$2"));
}
