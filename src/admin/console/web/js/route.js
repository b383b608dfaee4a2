// The address after `#`. It holds all that a page shows, so that any view can be shared.

import { exchangePath, queuePath, withQuery } from "./api.js";
import { Store } from "./store.js";

function read() {
  const [, base = "", search] = location.hash.match(/^#\/([^?]*)\??(.*)$/) ?? [];
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    return { base, parts: base.split("/").map(decodeURIComponent), query };
  } catch {
    return { base, parts: [base], query };
  }
}

export const route = new Store(read());
addEventListener("hashchange", () => route.set(read()));

/** @typedef {Record<string, unknown>} Query */

/** @type {(base: string, query?: Query) => string} */
export const link = (base, query = {}) => withQuery(`#/${base}`, query);

/** @type {(changes: Query) => string} */
export const linkHere = (changes) => link(route.value.base, { ...route.value.query, ...changes });

/** @type {(kind: string, it: import("./records.js").Named, query?: Query) => string} */
export const linkTo = (kind, it, query) =>
  link(kind === "queue" ? queuePath(it) : exchangePath(it), query);

/** @param {string} address */
export function go(address) {
  location.hash = address;
  route.set(read());
}

/**
 * Changes the query without a new step for the back button.
 * @param {Query} changes
 */
export function replaceQuery(changes) {
  history.replaceState(null, "", linkHere(changes));
  route.set(read());
}
