// Calls to the management API, and the session that they are made in.

import { sentence } from "./errors.js";
import { parse } from "./json.js";
import { Store } from "./store.js";

const TOKEN_KEY = "leveret.session";
/** A little more than the broker itself gives a request. */
const PATIENCE_MS = 35_000;

/** The session's token. Unlike a cookie, it is never sent to other ports of the same host. */
export const token = new Store(localStorage.getItem(TOKEN_KEY));
/** Why the broker has ended the last session, if it has. */
export const endOfSession = new Store("");
/** @type {Store<import("./records.js").User | undefined>} */
export const currentUser = new Store(undefined);
/** The virtual hosts that the user may see. */
export const vhosts = new Store(/** @type {string[]} */ ([]));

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

/** @param {string} reason Of a refusal. */
function noteEndOfSession(reason) {
  const cause =
    reason === "Not management user"
      ? "the user no longer has a management tag"
      : reason.match(/^Session ended: (.*)/)?.[1];
  if (!cause) return;
  endOfSession.set(cause);
  storeToken(null);
}

/**
 * Sends text, and gives the text of the answer.
 * @param {string} method
 * @param {string} target Below `api/`.
 * @param {string} [body]
 * @param {Record<string, string>} [headers]
 */
export async function send(method, target, body, headers) {
  // A browser would resolve it, and so send the request to something else.
  if (/\/\.\.?(\/|\?|$)/.test(target)) {
    throw new ApiError(400, "A browser cannot address the names “.” and “..”. Use an AMQP client.");
  }
  const authorization = headers?.authorization ?? `Bearer ${token.value}`;
  const silence = () => {
    const doubt =
      method === "GET" ? "" : " If the request has reached it, it may still take effect.";
    throw new ApiError(0, `The broker does not answer.${doubt}`);
  };
  const response = await fetch(`api/${target}`, {
    method,
    headers: { authorization, "content-type": "application/json", ...headers },
    body,
    // This keeps the browser from answering a 401 with a login prompt of its own.
    credentials: "omit",
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(silence);
  const text = await response.text().catch(silence);
  if (response.ok) return text;
  // Any other answer is a proxy's.
  const isBrokers = response.headers.get("content-type")?.includes("json") && text;
  if (!isBrokers && response.status >= 502) silence();
  const reason = (isBrokers && parse(text).reason) || `${response.status} ${response.statusText}`;
  if (authorization === `Bearer ${token.value}`) noteEndOfSession(reason);
  throw new ApiError(response.status, sentence(reason));
}

/**
 * The same with JSON.
 * @param {string} method
 * @param {string} target
 * @param {unknown} [body]
 * @param {Record<string, string>} [headers]
 * @returns {Promise<any>}
 */
export const call = async (method, target, body, headers) =>
  parse((await send(method, target, JSON.stringify(body), headers)) || "{}");

/** @param {string} target */
export const get = (target) => call("GET", target);

/**
 * Gives null for what does not exist.
 * @param {string} target
 */
export const find = (target) =>
  get(target).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/**
 * The first page of a list.
 * @type {(target: string, size: number, query?: object) => Promise<import("./records.js").Page<any>>}
 */
export const firstPage = (target, size, query) =>
  get(withQuery(target, { page: 1, page_size: size, ...query }));

/**
 * A list's query for these names and no others.
 * @param {string[]} names
 */
export function exactly(names) {
  const escaped = names.map((it) => it.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return { name: `(?-i)^(${escaped.join("|")})$`, use_regex: true };
}

/**
 * A PUT that replaces nothing. A queue or an exchange is only ever declared, so it is looked for first.
 * @type {(target: string, body: unknown) => Promise<void>}
 */
export async function create(target, body) {
  if (/^(queues|exchanges)\//.test(target) && (await find(target))) {
    throw new Error("That name is taken.");
  }
  await call("PUT", target, body, { "if-none-match": "*" });
}

/**
 * A PUT that does not bring back what has been deleted meanwhile.
 * @type {(target: string, body: unknown) => Promise<void>}
 */
export const update = (target, body) => call("PUT", target, body, { "if-match": "*" });

/**
 * Has the broker refuse a change of users that would leave no administrator.
 * @param {string} target
 */
export const keepingAdministrator = (target) => withQuery(target, { "keep-administrator": true });

/**
 * The UTF-8 of a text, with a character for each byte, as headers take it.
 * @param {string} text
 */
export const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/**
 * @param {string} name
 * @param {string} password
 */
export async function logIn(name, password) {
  const authorization = `Basic ${btoa(asBytes(`${name}:${password}`))}`;
  const session = await call("POST", "session", undefined, { authorization });
  endOfSession.set("");
  storeToken(session.token);
}

/** The token is forgotten at once, even if the broker cannot be told. */
export function logOut() {
  const told = call("DELETE", "session");
  storeToken(null);
  return Promise.allSettled([told]);
}

/**
 * Only decides what is offered. The broker checks each request.
 * @param {string} tag
 */
export const hasTag = (tag) =>
  !!currentUser.value?.tags.some((it) => it === tag || it === "administrator");
