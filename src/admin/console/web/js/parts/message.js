// One message. Its body is only ever shown as text or as hex, whatever type it claims to have.

import { useState } from "preact/hooks";
import { bytes, count, duration, printable } from "../format.js";
import { html } from "../html.js";
import { badge, entity, Facts, faint, routingKey } from "./basics.js";

/** @import { Message } from "../records.js" */

const PREVIEW_CHARACTERS = 160;
const HEX_ROW = 16;
const TONES = new Map([
  ["unacked", "warn"],
  ["delayed", "info"],
]);

/**
 * @param {Uint8Array} body
 * @param {boolean} isCut Then it may end within a character.
 * @returns {string | null} Null if it is binary.
 */
function asText(body, isCut) {
  try {
    const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return body.includes(0) ? null : printable(decoder.decode(body, { stream: isCut }));
  } catch {
    return null;
  }
}

/** @param {Uint8Array} body */
function asHex(body) {
  const rows = Array.from({ length: Math.ceil(body.length / HEX_ROW) }, (_, row) => {
    const slice = [...body.subarray(row * HEX_ROW, (row + 1) * HEX_ROW)];
    const hex = slice.map((it) => it.toString(16).padStart(2, "0")).join(" ");
    const text = String.fromCharCode(...slice).replace(/[^ -~]/g, ".");
    return `${(row * HEX_ROW).toString(16).padStart(4, "0")}  ${hex.padEnd(HEX_ROW * 3)} ${text}`;
  });
  return rows.join("\n");
}

/** @type {(table: import("../records.js").Table) => [string, import("../html.js").Content][]} */
const entries = (table) =>
  Object.entries(table).map(([name, value]) => [
    printable(name),
    html`<code>${printable(JSON.stringify(value, null, 2))}</code>`,
  ]);

/** @param {{ message: Message, position: number, vhost: string }} props */
export function MessageRow({ message, position, vhost }) {
  const [isOpen, setOpen] = useState(false);
  const body = Uint8Array.from(atob(message.payload), (it) => it.charCodeAt(0));
  const isCut = body.length < message.payload_bytes;
  const text = asText(body, isCut);
  const { headers = {}, ...properties } = message.properties;
  /** @param {{ currentTarget: HTMLDetailsElement }} event */
  const onToggle = (event) => setOpen(event.currentTarget.open);
  const inside = () => html`
    <div class="columns">
      <div>
        <h3>${text === null ? "Body, in hex" : "Body"}</h3>
        <pre class=${text === null && "hex"} tabindex="0">${text ?? asHex(body)}</pre>
        ${isCut && faint(`The first ${bytes(body.length)} of ${bytes(message.payload_bytes)}.`)}
      </div>
      <div>
        <h3>Properties</h3>
        <${Facts} all=${[
          ["exchange", entity("exchange", vhost, message.exchange)],
          ["routing key", routingKey(message.routing_key)],
          ["redelivered", message.redelivered ? "yes" : "no"],
          ...entries(properties),
        ]} />
        ${Object.keys(headers).length > 0 && html`<h3>Headers</h3><${Facts} all=${entries(headers)} />`}
      </div>
    </div>`;
  const preview = text?.slice(0, PREVIEW_CHARACTERS) || faint(text === null ? "binary" : "(empty)");
  return html`
    <details class="message" onToggle=${onToggle}>
      <summary>
        ${faint(count(position))}
        <span>${badge(message.state, TONES.get(message.state))}</span>
        <span>${routingKey(message.routing_key)}</span>
        <span class="preview">${preview}</span>
        <span class="number">${bytes(message.payload_bytes)}</span>
        <span class="number">${duration(message.age_ms)}</span>
      </summary>
      ${isOpen && inside()}
    </details>`;
}
