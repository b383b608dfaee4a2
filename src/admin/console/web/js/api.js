// Calls to the management API, and the session that they are made in.

import { parse } from "./json.js";
import { Store } from "./store.js";

const TOKEN_KEY = "leveret.session";

/** The session's token. Unlike a cookie, it is never sent to other ports of the same host. */
export const token = new Store(localStorage.getItem(TOKEN_KEY));
export const hasExpired = new Store(false);
/** @type {Store<import("./records.js").User | undefined>} */
export const currentUser = new Store(undefined);

addEventListener("storage", () => token.set(localStorage.getItem(TOKEN_KEY)));

/** @param {string | null} value */
function storeToken(value) {
  if (value) localStorage.setItem(TOKEN_KEY, value);
  else localStorage.removeItem(TOKEN_KEY);
  token.set(value);
}

export class ApiError extends Error {
  /**
   * @param {number} status Zero if no answer came.
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/**
 * A template tag that escapes each name put into a path.
 * @param {TemplateStringsArray} fixed
 * @param {string[]} names
 */
export const path = (fixed, ...names) => String.raw(fixed, ...names.map(encodeURIComponent));

/**
 * Leaves out what is empty.
 * @param {string} base
 * @param {Record<string, unknown>} values
 */
export function withQuery(base, values) {
  const given = Object.entries(values).filter(([, value]) => value);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length ? `${base}?${query}` : base;
}

/** @param {import("./records.js").Named} queue */
export const queuePath = ({ vhost, name }) => path`queues/${vhost}/${name}`;

/** @param {import("./records.js").Named} exchange */
export const exchangePath = ({ vhost, name }) => path`exchanges/${vhost}/${name || "amq.default"}`;

/**
 * @param {string} method
 * @param {string} target Below `api/`.
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function call(method, target, body, authorization = `Bearer ${token.value}`) {
  // A browser would resolve it, and so send the request to something else.
  if (/\/\.\.?(\/|\?|$)/.test(target)) {
    throw new ApiError(400, "A browser cannot address the names “.” and “..”. Use an AMQP client.");
  }
  const response = await fetch(`api/${target}`, {
    method,
    headers: { authorization, "content-type": "application/json" },
    body: JSON.stringify(body),
    // This keeps the browser from answering a 401 with a login prompt of its own.
    credentials: "omit",
    cache: "no-store",
  }).catch(() => {
    throw new ApiError(0, "The broker does not answer.");
  });
  const text = await response.text();
  const answer = text && response.headers.get("content-type")?.includes("json") ? parse(text) : {};
  if (response.ok) return answer;
  if (answer.reason === "Session ended" && authorization === `Bearer ${token.value}`) {
    hasExpired.set(true);
    storeToken(null);
  }
  throw new ApiError(response.status, answer.reason ?? `${response.status} ${response.statusText}`);
}

/** @param {string} target */
export const get = (target) => call("GET", target);

/**
 * Gives null for what does not exist.
 * @param {string} target
 */
export const find = (target) =>
  get(target).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/**
 * A PUT that is not meant to replace anything.
 * @param {string} target
 * @param {unknown} body
 */
export async function create(target, body) {
  if (await find(target)) throw new Error("That name is taken.");
  await call("PUT", target, body);
}

/**
 * @param {string} name
 * @param {string} password
 */
export async function logIn(name, password) {
  const bytes = new TextEncoder().encode(`${name}:${password}`);
  const basic = `Basic ${btoa(String.fromCharCode(...bytes))}`;
  const session = await call("POST", "session", undefined, basic);
  hasExpired.set(false);
  storeToken(session.token);
}

/** The token is forgotten even if the broker cannot be told. */
export async function logOut() {
  await Promise.allSettled([call("DELETE", "session")]);
  storeToken(null);
}

/**
 * Only decides what is offered. The broker checks each request.
 * @param {string} tag
 */
export const hasTag = (tag) =>
  !!currentUser.value?.tags.some((it) => it === tag || it === "administrator");
