// JSON that keeps numbers as they were written. JavaScript would round AMQP's 64-bit integers,
// and make an integer of the float 1.0.

/** @type {JSON & { rawJSON?: (text: string) => unknown, isRawJSON?: (it: unknown) => boolean }} */
const json = JSON;

/** The fields of the API's answers that hold what a client wrote. */
const TABLES = new Set([
  "arguments",
  "client_properties",
  "definition",
  "effective_policy_definition",
  "headers",
]);

/** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
function keepSourceText(_, value, context) {
  const source = typeof value === "number" && context?.source;
  const isExact = source === String(value) && Math.abs(Number(value)) <= Number.MAX_SAFE_INTEGER;
  return source && !isExact && json.rawJSON ? json.rawJSON(source) : value;
}

/**
 * Outside tables, a float is a number to calculate with.
 * @param {any} value
 * @returns {any}
 */
function withPlainFloats(value) {
  if (json.isRawJSON?.(value)) return /[.e]/i.test(value.rawJSON) ? Number(value.rawJSON) : value;
  if (value && typeof value === "object") {
    for (const key of Object.keys(value)) {
      if (!TABLES.has(key)) value[key] = withPlainFloats(value[key]);
    }
  }
  return value;
}

/** @param {string} text */
export const parse = (text) => withPlainFloats(JSON.parse(text, keepSourceText));

/**
 * The numbers of well-formed JSON, and a colon for each of its keys.
 * @param {string} text
 */
const numbersAndKeys = (text) =>
  String(
    text
      .replace(/"(?:\\.|[^"\\])*"/g, "")
      .match(/[-\d][-+.\de]*|:/gi)
      ?.sort(),
  );

/**
 * Reads headers or arguments as they were typed into a form.
 * @param {string} label
 * @param {string} text
 * @returns {import("./records.js").Table}
 */
export function parseTable(label, text) {
  let table;
  try {
    table = JSON.parse(text.trim() || "{}", keepSourceText);
  } catch (error) {
    throw new Error(`${label} must be JSON: ${/** @type {Error} */ (error).message}`);
  }
  if (!table || Object.getPrototypeOf(table) !== Object.prototype) {
    throw new Error(`${label} must be a JSON object, such as {"count": 5}.`);
  }
  if (numbersAndKeys(JSON.stringify(table)) !== numbersAndKeys(text)) {
    throw new Error(`${label} must not repeat a key, or have a number that this browser alters.`);
  }
  return table;
}
