// Changes the document in place, so that a refresh keeps focus, scroll and selection. Nothing here parses markup.

import { visible, visibleLines } from "./text.js";

/** @template {Element} T @param {string} id @param {new () => T} type */
export function typed(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`#${id} is not an ${type.name}`);
  return found;
}

/** @param {string} id */
export const byId = (id) => typed(id, HTMLElement);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {(Node | string)[]} children
 */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

/** @param {Node} node @param {string} text @param {(text: string) => string} spell */
export function setText(node, text, spell = visible) {
  const shown = spell(text);
  if (node.textContent !== shown) node.textContent = shown;
}

/** @param {Node} node @param {unknown} error */
export const setProblem = (node, error) =>
  setText(node, error instanceof Error ? error.message : String(error), visibleLines);

/** @param {Node} node */
export function holdsSelection(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/** @template Item @typedef {{ node: Element, show?: (item: Item) => void }} Row */

/**
 * Gives a function that makes `parent`'s children follow a list. An item keeps its element while its key is listed.
 * @template Item
 * @param {Element} parent @param {(item: Item) => unknown} keyOf @param {(item: Item) => Row<Item>} create
 * @returns {(items: Item[]) => void}
 */
export function list(parent, keyOf, create) {
  /** @type {Map<unknown, Row<Item>>} */
  const rows = new Map();
  return (items) => {
    const wanted = new Map(items.map((item) => [keyOf(item), item]));
    for (const [key, { node }] of rows) {
      if (!wanted.has(key) && rows.delete(key)) node.remove();
    }
    let place = parent.firstElementChild;
    for (const [key, item] of wanted) {
      const row = rows.get(key) ?? create(item);
      rows.set(key, row);
      row.show?.(item);
      // Moving an element drops its focus and selection, so the others move around such a one.
      const stays = row.node === place || row.node.contains(document.activeElement) || holdsSelection(row.node);
      if (stays) place = row.node.nextElementSibling;
      else parent.insertBefore(row.node, place);
    }
  };
}
