// One exchange.

import { exchangePath, get } from "../api.js";
import { ago, count, exchangeName, perSecond, printable, rateOf } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import {
  Button,
  Card,
  Empty,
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
import { askToDelete } from "../parts/dialog.js";
import { ExplainForm, explain, Hops, Verdict } from "../parts/explain.js";
import { table } from "../parts/listing.js";
import { PublishButton } from "../parts/publish.js";
import { link, linkTo, route } from "../route.js";

/** @import { Exchange as Record, Named } from "../records.js" */
/** @import { Live } from "../live.js" */

/** @param {Named} exchange */
const inTopology = ({ vhost, name }) => {
  const { explain, key, headers } = route.value.query;
  return link("topology", { vhost, exchange: name || "amq.default", explain, key, headers });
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

/** @param {{ exchange: Named }} props */
function Unroutable({ exchange }) {
  const target = `${exchangePath(exchange)}/unroutable`;
  /** @type {Live<{ routing_key: string, count: number, last_seen_ms: number }[]>} */
  const live = useLive(target, () => get(target));
  /** @param {string} key */
  const why = (key) => linkTo("exchange", exchange, { tab: "explain-a-route", explain: true, key });
  return html`
    <${Card} title="Keys that lately reached no queue">
      ${loaded(live, (keys) =>
        keys.length
          ? table(
              [
                { label: "Routing key", cell: (it) => routingKey(it.routing_key) },
                { label: "Times", isNumber: true, cell: (it) => count(it.count) },
                { label: "Last seen", isNumber: true, cell: (it) => ago(it.last_seen_ms) },
                {
                  label: "",
                  isNumber: true,
                  cell: (it) => html`<a href=${why(it.routing_key)}>Explain</a>`,
                },
              ],
              keys,
            )
          : html`<${Empty} icon="check" title="Nothing unroutable">Every recent message has found a queue.<//>`,
      )}
    <//>`;
}

/** @param {Named} exchange */
const askToRemove = (exchange) =>
  askToDelete({
    kind: "exchange",
    name: exchange.name,
    target: exchangePath(exchange),
    effect: "Its bindings go with it, and so do any messages that it is delaying.",
    back: link("exchanges"),
  });

/** @param {Named} named */
export function Exchange(named) {
  /** @type {Live<Record>} */
  const live = useLive(exchangePath(named), () => get(exchangePath(named)));
  return loaded(live, (exchange) => {
    const { vhost, name, message_stats, messages_delayed } = exchange;
    const delays = messages_delayed !== undefined;
    const isBuiltIn = !name || name.startsWith("amq.");
    const about = html`${features(exchange)} in virtual host ${printable(vhost)}${Object.keys(exchange.arguments).length > 0 && " ·"} ${pairs(exchange.arguments)}`;
    return html`
      <${Heading} title=${exchangeName(name)} parent="Exchanges" about=${about}>
        <a class="button" href=${inTopology(exchange)}>Show in topology</a>
        ${!exchange.internal && html`<${PublishButton} exchange=${exchange} />`}
        ${!isBuiltIn && html`<${Button} look="risky" icon="trash" onClick=${() => askToRemove(exchange)}>Delete<//>`}
      <//>
      <${Stats} all=${[
        ["Published", perSecond(rateOf(message_stats, "publish_in"))],
        ["Routed", perSecond(rateOf(message_stats, "publish_out"))],
        ...(delays ? [["Delayed", count(messages_delayed)]] : []),
      ]} />
      <${Tabs} all=${{
        Bindings: () => html`<${Bindings} kind="exchange" of=${exchange} />`,
        "Explain a route": () => html`<${Explain} exchange=${exchange} />`,
        Unroutable: () => html`<${Unroutable} exchange=${exchange} />`,
        ...(delays && {
          Browse: () => html`<${Browse} source=${exchangePath(exchange)} vhost=${vhost} />`,
        }),
      }} />`;
  });
}
