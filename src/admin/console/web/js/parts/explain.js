// Explaining a route: the question, which is kept in the address, and the answer hop by hop.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { call, exchangePath } from "../api.js";
import { count, duration, exchangeName, plural, printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { refresh } from "../live.js";
import { go, linkHere, route } from "../route.js";
import { Button, badge, entity, faint, Icon, Notice, pairs, routingKey } from "./basics.js";
import { Field, Form } from "./form.js";

/** @import { Binding, Explanation, Hop, Named } from "../records.js" */

const LISTED_AT_FIRST = 20;
const LISTED_AT_ONCE = 500;

/** @param {Record<string, string | undefined>} question */
const messageOf = ({ key = "", headers = "", properties = "" }) => ({
  routing_key: key,
  headers: parseTable("Headers", headers),
  properties: parseTable("Properties", properties),
});

/**
 * Gives null if the address asks nothing.
 * @param {Named} exchange
 * @returns {Promise<Explanation | null>}
 */
export async function explain(exchange) {
  if (!route.value.query.explain) return null;
  const message = { ...messageOf(route.value.query), allow_internal: true };
  return call("POST", `${exchangePath(exchange)}/explain`, message);
}

/** @param {{ children?: import("../html.js").Content }} props Further fields. */
export function ExplainForm({ children }) {
  const { key, headers, properties, exchange } = route.value.query;
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  // The fields follow the address, as when the back button is used, and keep the focus.
  useLayoutEffect(
    () => box.current?.querySelector("form")?.reset(),
    [key, headers, properties, exchange],
  );
  /** @param {import("./form.js").Values} values */
  function submit(values) {
    messageOf(values);
    const address = linkHere({ ...values, queue: "", search: "", explain: true });
    if (address === location.hash) refresh();
    else go(address);
  }
  return html`
    <div class="inline" ref=${box}>
      <${Form} submit=${submit} buttons=${html`<${Button} type="submit" look="primary" icon="route">Explain<//>`}>
        ${children}
        <${Field} label="Routing key" name="key" value=${key} placeholder="Empty" />
        <${Field} label="Headers" name="headers" value=${headers} placeholder='Such as {"count": 5}' />
        <${Field} label="Properties" name="properties" value=${properties} placeholder='Such as {"type": "a"}' />
      <//>
    </div>`;
}

/**
 * The first items of a list, and a button for more.
 * @template T
 * @param {{ all: T[], show: (it: T) => unknown, total?: number }} props `total` counts those too that the broker has left out.
 */
function Some({ all, show, total = all.length }) {
  const [most, setMost] = useState(LISTED_AT_FIRST);
  const [shown, more] = [all.slice(0, most), Math.min(all.length - most, LISTED_AT_ONCE)];
  const rest =
    more > 0
      ? html`<button type="button" class="chip" onClick=${() => setMost(most + more)}>Show ${count(more)} more</button>`
      : faint(`and ${count(total - shown.length)} more`);
  return html`${shown.map(show)}${total > shown.length && html`<li>${rest}</li>`}`;
}

/** @param {Hop} hop */
function describeArrival({ via, from }) {
  if (via === "publish") return "published here";
  return `${via === "alternate" ? "the alternate of" : "bound to"} ${exchangeName(from ?? "")}`;
}

/** @param {Hop} hop */
const missingAlternate = ({ exchange, missing_alternate: name }) =>
  name &&
  html`<p>The alternate exchange of ${exchangeName(exchange)}, “${printable(name)}”, does not exist.</p>`;

/** @param {{ explanation: Explanation, vhost: string }} props */
export function Verdict({ explanation: { queues, delay_ms, hops }, vhost }) {
  if (!queues.length) {
    return html`
      <${Notice} tone="warn">
        <b>Reaches no queue.</b> It would be dropped, or returned if mandatory.${hops.map(missingAlternate)}
      <//>`;
  }
  /** @param {string} name */
  const queue = (name) => html`<li>${entity("queue", vhost, name)}</li>`;
  return html`
    <${Notice} tone="good">
      <b>Reaches ${plural(queues.length, "queue")}${delay_ms ? ` after ${duration(delay_ms)}` : ""}</b>
      <ul class="pairs" aria-label="Queues reached"><${Some} all=${queues} show=${queue} /></ul>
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
            <ul>
              <${Some} all=${hop.matched} show=${binding} total=${hop.matched_count} />
              ${hop.near_misses.map(binding)}
              ${hop.missing_alternate && html`<li class="miss"><${Icon} name="x" />${missingAlternate(hop)}</li>`}
            </ul>
          </li>`,
      )}
    </ol>`;
}
