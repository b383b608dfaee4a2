// Keyboard shortcuts: `/` to search, `g` and a letter to go to a section, `j` and `k` for rows.

const TYPING = "input, textarea, select, dialog";

/** @param {number} step */
export function moveAmongRows(step) {
  const rows = [...document.querySelectorAll("main .scrolls tbody tr, main .message")];
  const next = rows[rows.findIndex((row) => row.contains(document.activeElement)) + step];
  /** @type {HTMLElement | null} */ (next?.querySelector("a, summary, button"))?.focus();
}

let previous = "";

/** @param {KeyboardEvent} event */
export function onKey(event) {
  const isTyping = event.target instanceof Element && event.target.closest(TYPING);
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const keys = previous === "g" ? `g ${event.key}` : event.key;
  previous = keys;
  if (keys === "j" || keys === "k") moveAmongRows(keys === "j" ? 1 : -1);
  const target = document.querySelector(`[data-keys="${CSS.escape(keys)}"]`);
  if (target instanceof HTMLElement) {
    event.preventDefault();
    target.focus();
    target.click();
  }
}
