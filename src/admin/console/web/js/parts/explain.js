// Explaining a route: the question, which is kept in the address, and the answer hop by hop.

import { useLayoutEffect, useRef } from "preact/hooks";
import { call, exchangePath } from "../api.js";
import { count, duration, exchangeName, plural } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { refresh } from "../live.js";
import { go, linkHere, route } from "../route.js";
import { Button, badge, entity, faint, Icon, Notice, pairs, routingKey } from "./basics.js";
import { Field, Form } from "./form.js";

/** @import { Binding, Explanation, Hop, Named } from "../records.js" */

const LISTED_MAX = 20;

/**
 * Gives null if the address asks nothing.
 * @param {Named} exchange
 * @returns {Promise<Explanation | null>}
 */
export async function explain(exchange) {
  const { explain: isAsked, key = "", headers = "" } = route.value.query;
  if (!isAsked) return null;
  const message = { routing_key: key, headers: parseTable("Headers", headers) };
  return call("POST", `${exchangePath(exchange)}/explain`, message);
}

/** @param {{ children?: import("../html.js").Content }} props Further fields. */
export function ExplainForm({ children }) {
  const { key, headers, exchange } = route.value.query;
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  // The fields follow the address, as when the back button is used, and keep the focus.
  useLayoutEffect(() => box.current?.querySelector("form")?.reset(), [key, headers, exchange]);
  /** @param {import("./form.js").Values} values */
  function submit(values) {
    parseTable("Headers", values.headers);
    const address = linkHere({ ...values, queue: "", search: "", explain: true });
    if (address === location.hash) refresh();
    else go(address);
  }
  return html`
    <div class="inline" ref=${box}>
      <${Form} submit=${submit} buttons=${html`<${Button} type="submit" look="primary" icon="route">Explain<//>`}>
        ${children}
        <${Field} label="Routing key" name="key" value=${key} placeholder="order.eu.created" />
        <${Field} label="Headers" name="headers" value=${headers} placeholder='{"count": 5}' />
      <//>
    </div>`;
}

/** @type {<T>(all: T[], show: (it: T) => unknown, total?: number) => unknown} */
const some = (all, show, total = all.length) => html`
  ${all.slice(0, LISTED_MAX).map(show)}
  ${total > LISTED_MAX && html`<li>${faint(`and ${count(total - LISTED_MAX)} more`)}</li>`}`;

/** @param {Hop} hop */
function describeArrival({ via, from }) {
  if (via === "publish") return "published here";
  return `${via === "alternate" ? "the alternate of" : "bound to"} ${exchangeName(from ?? "")}`;
}

/** @param {{ explanation: Explanation, vhost: string }} props */
export function Verdict({ explanation: { queues, delay_ms }, vhost }) {
  if (!queues.length)
    return html`<${Notice} tone="warn"><b>Reaches no queue.</b> It would be dropped, or returned if mandatory.<//>`;
  return html`
    <${Notice} tone="good">
      <b>Reaches ${plural(queues.length, "queue")}${delay_ms ? ` after ${duration(delay_ms)}` : ""}</b>
      <ul class="pairs" aria-label="Queues reached">${some(queues, (it) => html`<li>${entity("queue", vhost, it)}</li>`)}</ul>
    <//>`;
}

/** @param {{ explanation: Explanation, vhost: string }} props */
export function Hops({ explanation, vhost }) {
  /** @param {Binding} it */
  const binding = (it) => html`
    <li class=${it.reason ? "miss" : "match"}>
      <${Icon} name=${it.reason ? "x" : "check"} />
      <div>
        <span class="pairs">
          ${it.routing_key && routingKey(it.routing_key)} ${pairs(it.arguments)} ${faint("→")}
          ${entity(it.destination_type, vhost, it.destination)}
        </span>
        ${it.reason && html`<p>${it.reason}</p>`}
      </div>
    </li>`;
  return html`
    <ol class="hops" aria-label="Hops">
      ${explanation.hops.map(
        (hop) => html`
          <li>
            <div class="pairs">
              ${entity("exchange", vhost, hop.exchange)} ${badge(hop.type)}
              ${hop.deduplicates && badge("drops duplicates", "warn")}
              ${faint(`${describeArrival(hop)} · ${count(hop.matched_count)} of ${plural(hop.bindings, "binding")} matched`)}
            </div>
            <ul>${some(hop.matched, binding, hop.matched_count)}${some(hop.near_misses, binding)}</ul>
          </li>`,
      )}
    </ol>`;
}
