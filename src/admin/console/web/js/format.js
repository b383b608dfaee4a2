// Numbers and names as people read them.

const INTEGER = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });

export const count = (value = 0) => INTEGER.format(value);
export const compact = (value = 0) => COMPACT.format(value);

/** @type {(value: number, noun: string) => string} */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
const rounded = (value) => (value < 100 ? THREE_DIGITS : INTEGER).format(value);

export const perSecond = (value = 0) => `${rounded(value)}/s`;

/** @type {(stats: import("./records.js").Stats | undefined, name: string) => number} */
export const rateOf = (stats, name) => stats?.[`${name}_details`]?.rate ?? 0;

/**
 * In the largest unit of which there is at least one.
 * @param {number} value
 * @param {Record<string, number>} units
 */
function scaled(value, units) {
  const all = Object.entries(units);
  const [unit, size] = all.findLast(([, size]) => value >= size) ?? all[0];
  return `${rounded(value / size)} ${unit}`;
}

export const bytes = (value = 0) =>
  scaled(value, { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 });

export const duration = (ms = 0) => scaled(ms, { ms: 1, s: 1e3, min: 6e4, h: 36e5, d: 864e5 });

/** @param {number} unixMs */
export const ago = (unixMs) => `${duration(Math.max(0, Date.now() - unixMs))} ago`;

/** @param {number} unixMs */
export const clock = (unixMs) => CLOCK.format(unixMs);

/** @param {number} unixMs A client may have written any number. */
export const date = (unixMs) => (Number.isNaN(+new Date(unixMs)) ? "no date" : DATE.format(unixMs));

/**
 * Spells out control characters, and those that would reorder the text around them.
 * @param {string} text
 */
export const printable = (text) =>
  text.replace(
    /[^\P{Cc}\n\r\t]|\p{Bidi_Control}/gu,
    (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

/** @param {string} name */
export const exchangeName = (name) =>
  name && name !== "amq.default" ? printable(name) : "(default exchange)";
