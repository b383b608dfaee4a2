// One exchange.

import { exchangePath, get } from "../api.js";
import { ago, count, exchangeName, perSecond, plural, printable, rateOf } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import {
  Button,
  Card,
  Empty,
  entity,
  faint,
  features,
  Heading,
  loaded,
  pairs,
  routingKey,
  Stats,
  Tabs,
} from "../parts/basics.js";
import { Bindings } from "../parts/bindings.js";
import { Browse } from "../parts/browse.js";
import { Trends } from "../parts/chart.js";
import { dependents } from "../parts/dependents.js";
import { askToDelete } from "../parts/dialog.js";
import { ExplainForm, explain, Hops, Verdict } from "../parts/explain.js";
import { table } from "../parts/listing.js";
import { PublishButton } from "../parts/publish.js";
import { Tap } from "../parts/tap.js";
import { link, linkBack, linkTo, route } from "../route.js";

/** @import { Exchange as Record, Named, Table } from "../records.js" */
/** @import { Live } from "../live.js" */

/** @param {Named} exchange */
const inTopology = ({ vhost, name }) => {
  const { explain, key, headers, properties } = route.value.query;
  return link("topology", {
    vhost,
    exchange: name || "amq.default",
    explain,
    key,
    headers,
    properties,
  });
};

/** @param {{ exchange: Named }} props */
function Explain({ exchange }) {
  const { vhost } = exchange;
  const live = useLive(location.hash, () => explain(exchange), 0);
  const unasked = html`
    <${Empty} icon="route" title="Where would a message go?">
      See which bindings match, and why the near misses do not. Nothing is published.
    <//>`;
  return html`
    <section class="card" aria-label="Explain a route">
      <${ExplainForm} />
      ${loaded(live, (it) =>
        it
          ? html`
          <div class="stack padded">
            <${Verdict} explanation=${it} vhost=${vhost} />
            <${Hops} explanation=${it} vhost=${vhost} />
            <a href=${inTopology(exchange)}>See this route in the topology</a>
          </div>`
          : unasked,
      )}
    </section>`;
}

/**
 * @typedef {object} Miss
 * @property {string} exchange Where the message was sent, which may be one that leads here.
 * @property {string} routing_key
 * @property {Table | null} headers Those of the latest, unless they are too large or not for this user.
 * @property {number} count
 * @property {number} last_seen_ms
 */

/** @param {{ exchange: Named }} props */
function Unroutable({ exchange }) {
  const [target, { vhost }] = [`${exchangePath(exchange)}/unroutable`, exchange];
  /** @type {Live<Miss[]>} */
  const live = useLive(target, () => get(target));
  /** @param {Miss} it */
  function why({ exchange: name, routing_key: key, headers }) {
    const text = headers && Object.keys(headers).length ? JSON.stringify(headers) : "";
    const question = { tab: "explain-a-route", explain: true, key, headers: text };
    return html`
      <a href=${linkTo("exchange", { vhost, name }, question)}>Explain</a>
      ${!headers && faint(" without its headers")}`;
  }
  /** @type {import("../parts/listing.js").Column<Miss>[]} */
  const columns = [
    { label: "Routing key", cell: (it) => routingKey(it.routing_key) },
    { label: "Sent to", cell: (it) => entity("exchange", vhost, it.exchange) },
    { label: "Times", isNumber: true, cell: (it) => count(it.count) },
    { label: "Last seen", isNumber: true, cell: (it) => ago(it.last_seen_ms) },
    { label: "", isNumber: true, cell: why },
  ];
  const none = html`
    <${Empty} icon="check" title="Nothing unroutable">
      No message is known to have come here and reached no queue since the broker started.
    <//>`;
  return html`
    <${Card} title="Keys that lately reached no queue">
      ${loaded(live, (all) => (all.length ? table(columns, all, (it) => [it.exchange, it.routing_key]) : none))}
    <//>`;
}

/** @param {Named} exchange */
const askToRemove = (exchange) =>
  askToDelete({
    kind: "exchange",
    subject: exchange,
    target: exchangePath(exchange),
    preview: {
      /** @type {() => Promise<[Record, import("../records.js").Dependents]>} */
      load: () =>
        Promise.all([get(exchangePath(exchange)), get(`${exchangePath(exchange)}/dependents`)]),
      show: ([{ messages_delayed: delayed }, facts]) => html`
        <p><b>${plural(facts.bindings, "binding")}${delayed ? ` and ${plural(delayed, "delayed message")}` : ""} will go.</b></p>
        ${dependents(facts)}`,
    },
    back: linkBack("exchanges"),
  });

/** @param {Named} named */
export function Exchange(named) {
  const source = exchangePath(named);
  /** @type {Live<Record>} */
  const live = useLive(source, () => get(source));
  return loaded(live, (exchange) => {
    const { vhost, name, message_stats, messages_delayed, user_rights: may } = exchange;
    const delays = messages_delayed !== undefined;
    const isBuiltIn = !name || name.startsWith("amq.");
    const canBeTapped = !!name && !name.startsWith("amq.rabbitmq.");
    const about = html`
      ${features(exchange)} in virtual host ${printable(vhost)} ${pairs(exchange.arguments)}
      ${exchange.alternate_exchange && html`<span>· alternate ${entity("exchange", vhost, exchange.alternate_exchange)}</span>`}`;
    /** @param {string} counter */
    const flow = (counter) =>
      message_stats ? perSecond(rateOf(message_stats, counter)) : faint("–");
    return html`
      <${Heading} title=${exchangeName(name)} parent=${["Exchanges", "exchanges"]} about=${about}>
        <a class="button" href=${inTopology(exchange)}>Show in topology</a>
        ${may.publish && html`<${PublishButton} exchange=${exchange} />`}
        ${may.configure && !isBuiltIn && html`<${Button} look="risky" icon="trash" onClick=${() => askToRemove(exchange)}>Delete<//>`}
      <//>
      <${Stats} all=${[
        ["Published", flow("publish_in"), "by clients, straight to it"],
        ["Routed", flow("publish_out"), "copies of those, to queues"],
        ...(delays ? [["Delayed", count(messages_delayed)]] : []),
      ]} />
      <${Tabs} all=${{
        Bindings: () => html`<${Bindings} of=${exchange} />`,
        "Incoming bindings": !!name && (() => html`<${Bindings} into="exchange" of=${exchange} />`),
        Activity: () => html`<${Trends} source=${source} />`,
        "Explain a route": may.write && (() => html`<${Explain} exchange=${exchange} />`),
        Unroutable: may.write && (() => html`<${Unroutable} exchange=${exchange} />`),
        Tap: may.read && canBeTapped && (() => html`<${Tap} source=${source} vhost=${vhost} />`),
        Browse: may.read && delays && (() => html`<${Browse} source=${source} vhost=${vhost} />`),
      }} />`;
  });
}
