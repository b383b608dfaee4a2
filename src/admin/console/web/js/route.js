// The address after `#`. It holds all that a page shows, so that any view can be shared.

import { exchangePath, queuePath, vhosts, withQuery } from "./api.js";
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

/** @type {Map<string, Record<string, string>>} How each page, and each tab of one, was left. */
const views = new Map();
/** @type {string | undefined} That of the last section that was open. */
let chosenVhost;

function follow() {
  const now = read();
  views.set(JSON.stringify([now.base, now.query.tab]), now.query);
  if (now.parts.length === 1) chosenVhost = now.query.vhost;
  route.set(now);
}

follow();
addEventListener("hashchange", follow);

/** @typedef {Record<string, unknown>} Query */

/** @type {(base: string, query?: Query) => string} */
export const link = (base, query = {}) => withQuery(`#/${base}`, query);

/** @type {(changes: Query) => string} */
export const linkHere = (changes) => link(route.value.base, { ...route.value.query, ...changes });

/** @type {(kind: string, it: import("./records.js").Named, query?: Query) => string} */
export const linkTo = (kind, it, query) =>
  link(kind === "queue" ? queuePath(it) : exchangePath(it), query);

/**
 * A section as it was left, but in the virtual host that is chosen now, if the user may enter that.
 * @param {string} base
 */
export function linkBack(base) {
  const vhost = vhosts.value.find((it) => it === chosenVhost);
  const view = views.get(JSON.stringify([base, undefined])) ?? {};
  const { search, sort, reverse } = view;
  return link(base, view.vhost === vhost ? view : { search, sort, reverse, vhost });
}

/**
 * A tab of this page, as it was left. The first has no name.
 * @param {string | undefined} tab
 */
export function linkToTab(tab) {
  const { base, query } = route.value;
  return link(base, { ...views.get(JSON.stringify([base, tab])), vhost: query.vhost, tab });
}

/** @param {string} address */
export function go(address) {
  location.hash = address;
  follow();
}

/**
 * Changes the query without a new step for the back button.
 * @param {Query} changes
 */
export function replaceQuery(changes) {
  history.replaceState(null, "", linkHere(changes));
  follow();
}
