// One message. Its body is only ever shown as text or as hex, whatever type it claims to have.

import { useState } from "preact/hooks";
import { bytes, clock, count, date, duration, printable } from "../format.js";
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

/**
 * A value as JSON. A timestamp, and the time of each death, are given as dates too.
 * @type {(name: string, value: any) => import("../html.js").Content}
 */
function shown(name, value) {
  const deaths = name === "x-death" && Array.isArray(value) ? value : [];
  const seconds = name === "timestamp" ? [value] : deaths.map((it) => it?.time);
  const dates = seconds.filter((it) => typeof it === "number").map((it) => date(it * 1000));
  return html`
    ${dates.length > 0 && html`<div>${dates.join("; ")}</div>`}
    <code>${printable(JSON.stringify(value, null, 2))}</code>`;
}

/** @param {import("../records.js").Table} table */
const entries = (table) =>
  Object.entries(table).map(([name, value]) => [printable(name), shown(name, value)]);

/** @param {Message} message */
const bodyOf = ({ payload, payload_encoding }) =>
  payload_encoding === "base64"
    ? Uint8Array.from(atob(payload), (it) => it.charCodeAt(0))
    : new TextEncoder().encode(payload);

/** @param {{ time: string }} props What the last column has. */
export const MessageLabels = ({ time }) => html`
  <div class="labels" aria-hidden="true">
    <span>#</span><span>State</span><span>Routing key</span><span>Body</span>
    <span class="number">Size</span><span class="number">${time}</span>
  </div>`;

/** @param {{ message: Message, position: number, vhost: string, at?: number }} props `at` is when it was read. */
export function MessageRow({ message, position, vhost, at = 0 }) {
  const [isOpen, setOpen] = useState(false);
  const { state = "passed", due_in_ms, time_ms } = message;
  const isDue = typeof due_in_ms === "number";
  const body = bodyOf(message);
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
          ...(time_ms ? [] : [["redelivered", message.redelivered ? "yes" : "no"]]),
          ...(isDue ? [["due", date(at + due_in_ms)]] : []),
          ...entries(properties),
        ]} />
        ${Object.keys(headers).length > 0 && html`<h3>Headers</h3><${Facts} all=${entries(headers)} />`}
        ${message.headers_left_out && faint("Its headers are too large for a tap.")}
      </div>
    </div>`;
  const preview = text?.slice(0, PREVIEW_CHARACTERS) || faint(text === null ? "binary" : "(empty)");
  return html`
    <details class="message" onToggle=${onToggle}>
      <summary>
        ${faint(count(position))}
        <span>${badge(isDue ? `due in ${duration(due_in_ms)}` : state, TONES.get(state))}</span>
        <span>${routingKey(message.routing_key)}</span>
        <span class="preview">${preview}</span>
        <span class="number">${bytes(message.payload_bytes)}</span>
        <span class="number">${time_ms ? clock(time_ms) : duration(message.age_ms)}</span>
      </summary>
      ${isOpen && inside()}
    </details>`;
}
