// The end of one of a job's logs.

/** @import { Api } from "./api.js" */
import { element, holdsSelection, setText } from "./dom.js";
import { size, visibleLines } from "./text.js";

/** How much is kept: in bytes when it is asked for, and in characters once it is shown. */
const TAIL = 64 << 10;

export class Log {
  #api;
  #id;
  #stream;
  #text;
  #note = element("span", { className: "hint" });
  #decoder = new TextDecoder();
  /** Undefined when the next read starts afresh, near the end. @type {number | undefined} */
  #offset;
  #shown = 0;
  #cut = false;
  /** Whether the last read reached the end. */
  complete = false;

  /** @param {Api} api @param {number} id @param {"stdout" | "stderr"} stream */
  constructor(api, id, stream) {
    this.#api = api;
    this.#id = id;
    this.#stream = stream;
    this.#text = element("pre", { id: stream, tabIndex: 0, role: "region", ariaLabel: stream });
    const heading = element("div", { className: "heading" }, element("h3", {}, stream), this.#note);
    this.node = element("div", { hidden: true }, heading, this.#text);
  }

  /** Whether someone has scrolled up or selected text, which must then stay where it is. */
  get #isBeingRead() {
    const { scrollHeight, scrollTop, clientHeight } = this.#text;
    return scrollHeight - scrollTop - clientHeight > 8 || holdsSelection(this.#text);
  }

  async refresh() {
    this.complete = false;
    if (this.#isBeingRead && (this.#offset === undefined || this.#shown > 2 * TAIL)) {
      return setText(this.#note, "paused while you read; scroll to the end to follow");
    }
    const offset = this.#offset;
    const { bytes, next, size: total } = await this.#api.log(this.#id, this.#stream, offset ?? -TAIL);
    if (offset !== undefined && (total < offset || total - offset > TAIL)) {
      this.#offset = undefined;
      if (this.#isBeingRead) return;
    }

    const follows = !this.#isBeingRead;
    const afresh = this.#offset === undefined;
    if (afresh) {
      this.#text.replaceChildren();
      [this.#decoder, this.#shown, this.#cut] = [new TextDecoder(), 0, total > TAIL];
    }
    let text = this.#decoder.decode(bytes.subarray(-TAIL), { stream: true });
    if (afresh && this.#cut) text = text.slice(text.slice(0, 1000).indexOf("\n") + 1);
    this.#append(visibleLines(text), follows);
    this.complete = next === total && (offset ?? 0) <= total;
    this.#offset = this.complete ? next : undefined;

    this.node.hidden = total === 0;
    setText(this.#note, this.#cut ? `the end of ${size(total)}; fthost logs ${this.#id} prints all` : "");
    if (follows) this.#text.scrollTop = this.#text.scrollHeight;
  }

  /** @param {string} text @param {boolean} trims */
  #append(text, trims) {
    if (text) this.#text.append(text);
    this.#shown += text.length;
    while (trims && this.#text.firstChild instanceof Text && this.#shown - this.#text.firstChild.length >= TAIL) {
      this.#shown -= this.#text.firstChild.length;
      this.#text.firstChild.remove();
      this.#cut = true;
    }
  }
}
