// JSON that keeps AMQP's 64-bit integers exact, which JavaScript's numbers would round.

/** @type {JSON & { rawJSON?: (text: string) => unknown }} */
const json = JSON;

/** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
const keepExact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context?.source
    ? json.rawJSON?.(context.source)
    : value;

/** @param {string} text */
export const parse = (text) => JSON.parse(text, keepExact);

/**
 * Reads headers or arguments as they were typed into a form.
 * @param {string} label
 * @param {string} text
 * @returns {import("./records.js").Table}
 */
export function parseTable(label, text) {
  try {
    const table = parse(text.trim() || "{}");
    if (table && Object.getPrototypeOf(table) === Object.prototype) return table;
  } catch (error) {
    throw new Error(`${label} must be JSON: ${/** @type {Error} */ (error).message}`);
  }
  throw new Error(`${label} must be a JSON object, such as {"count": 5}.`);
}
