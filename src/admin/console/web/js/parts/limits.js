// The limits of a virtual host or a user.

import { call, hasTag } from "../api.js";
import { bytes, count } from "../format.js";
import { html } from "../html.js";
import { Button, Card, Facts, faint } from "./basics.js";
import { ask } from "./dialog.js";
import { Field } from "./form.js";

const QUOTA = "max-stored-bytes";
/** @type {Record<string, string>} */
const LABELS = {
  "max-connections": "Connections",
  "max-channels": "Channels",
  "max-queues": "Queues",
  [QUOTA]: "Stored bytes",
};

/** @type {(name: string, text: string) => number} */
function parseLimit(name, text) {
  const [, digits, prefix = "", binary] =
    text.match(/^(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?$/i) ?? [];
  const power = prefix ? "kmgt".indexOf(prefix.toLowerCase()) + 1 : 0;
  const value = Math.round(Number(digits) * (binary ? 1024 : 1000) ** power);
  if (Number.isSafeInteger(value) && (name === QUOTA || /^\d+$/.test(text))) return value;
  const form = name === QUOTA ? "a size, such as 10GB" : "a whole number";
  throw new Error(`${LABELS[name]} must be ${form}, or empty for no limit.`);
}

/**
 * @param {object} props
 * @param {string} props.name Whose they are.
 * @param {string} props.target The path below which each has its own.
 * @param {string[]} props.names The limits that it can have.
 * @param {import("../records.js").Limits} props.limits Those that are set. A negative one is none.
 */
export function Limits({ name, target, names, limits }) {
  /** @param {string} it */
  const textOf = (it) => (JSON.stringify(limits[it]) ?? "").replace(/^-.*/, "");
  /** @param {import("./form.js").Values} values */
  async function act(values) {
    const changed = names
      .map((it) => [it, values[it].trim()])
      .filter(([it, text]) => text !== textOf(it));
    const requests = changed.map(([it, text]) => ({
      it,
      body: text ? { value: parseLimit(it, text) } : undefined,
    }));
    for (const { it, body } of requests)
      await call(body ? "PUT" : "DELETE", `${target}/${it}`, body);
    return "The limits were saved.";
  }
  const fields = names.map(
    (it) => html`
      <${Field} label=${LABELS[it]} name=${it} value=${textOf(it)} placeholder="No limit"
        hint=${it === QUOTA && "Such as 10GB. Its publishers are blocked while it holds that much."} />`,
  );
  const body = html`${fields}<p class="faint">What is there already stays. A limit of 0 lets nothing more in.</p>`;
  const edit = () => ask({ title: "Edit limits", subject: { name }, body, verb: "Save", act });
  /** @param {string} it */
  const shown = (it) =>
    textOf(it) ? (it === QUOTA ? bytes : count)(Number(textOf(it))) : faint("no limit");
  return html`
    <${Card} title="Limits" aside=${hasTag("administrator") && html`<${Button} onClick=${edit}>Edit limits<//>`}>
      <${Facts} all=${names.map((it) => [LABELS[it], shown(it)])} />
    <//>`;
}
