// The small parts that several panels have.

import { byId, element, list, setProblem, setText, typed } from "./dom.js";

/**
 * Makes a button's handler, which runs once at a time and shows its failure in `problem`.
 * @param {HTMLElement} button @param {HTMLElement} problem @param {() => Promise<void>} work
 */
export function action(button, problem, work) {
  return async () => {
    if (button.ariaDisabled === "true") return;
    // `disabled` would drop the focus.
    button.ariaDisabled = "true";
    setText(problem, "");
    await work().catch((error) => setProblem(problem, error));
    button.ariaDisabled = null;
  };
}

/** @param {string} question @param {string} yes @returns {Promise<boolean>} */
export function confirmed(question, yes) {
  const dialog = typed("confirmation", HTMLDialogElement);
  setText(byId("question"), question);
  setText(byId("agree"), yes);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

/** @param {HTMLSelectElement} select @returns {(choices: [value: string, label: string][]) => void} */
export const choices = (select) =>
  list(select, ([value]) => value, ([value, label]) => {
    const node = element("option", { value });
    setText(node, label);
    return { node };
  });

/** @typedef {{ label: string, fraction: number, value: string }} Bar */

/** @param {HTMLElement} parent @returns {(bars: Bar[]) => void} */
export const bars = (parent) =>
  list(parent, ({ label }) => label, ({ label }) => {
    const [fill, amount] = [element("span"), element("span", { className: "amount" })];
    const track = element("span", { className: "track" }, fill);
    return {
      node: element("div", { className: "bar" }, element("span", { className: "hint" }, label), track, amount),
      show({ fraction, value }) {
        fill.style.width = `${Math.min(1, fraction || 0) * 100}%`;
        setText(amount, value);
      },
    };
  });

/** @typedef {{ label: string, look: string, value: string }} Key `look` holds the classes of its line or area. */

/** @param {HTMLElement} parent @returns {(keys: Key[]) => void} */
export const legend = (parent) =>
  list(parent, ({ label, look }) => `${look} ${label}`, (key) => {
    const [name, amount] = [element("span", { className: "clipped" }), element("span", { className: "amount" })];
    setText(name, key.label);
    return {
      node: element("li", {}, element("span", { className: `swatch ${key.look}` }), name, amount),
      show: ({ value }) => setText(amount, value),
    };
  });
