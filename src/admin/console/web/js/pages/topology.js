// The diagram of exchanges, bindings and queues, in which an explained route lights up.

import { exchangeName, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { AsOf, Card, Empty, Heading, loaded, Notice } from "../parts/basics.js";
import { ExplainForm, explain, Hops, Verdict } from "../parts/explain.js";
import { Field } from "../parts/form.js";
import { Search } from "../parts/listing.js";
import { currentVhost, VhostPicker } from "../parts/vhosts.js";
import { go, link, linkTo, route } from "../route.js";
import { Diagram } from "../topology/diagram.js";
import { loadGraph } from "../topology/load.js";

export function Topology() {
  const vhost = currentVhost();
  const { exchange, queue, search } = route.value.query;
  async function load() {
    const explanation = await explain({ vhost, name: exchange ?? "" });
    return { explanation, graph: await loadGraph(vhost, { exchange, queue, search }, explanation) };
  }
  const live = useLive(location.hash, load, 0);
  const { explanation, graph } = live.data ?? {};
  const focus = queue ?? exchange;
  const about =
    focus && !search
      ? html`
        Around <a href=${linkTo(queue ? "queue" : "exchange", { vhost, name: focus })}>${queue ? printable(queue) : exchangeName(focus)}</a>
        · <a href=${link("topology", { vhost })}>Show all</a>`
      : "Choose an exchange or a queue to see what surrounds it.";
  const empty = html`
    <${Empty} icon="network" title=${search ? "Nothing matches" : "Nothing to draw yet"}>
      Exchanges, queues and the bindings between them appear here.
    <//>`;
  const exchanges = [...(graph?.nodes.values() ?? [])].filter((it) => it.kind === "exchange");
  return html`
    <${Heading} title="Topology" about=${about}>
      <${VhostPicker} value=${vhost} choose=${(/** @type {string} */ it) => go(link("topology", { vhost: it }))} />
      <${Search} label="Find an exchange or a queue" />
      <${AsOf} live=${live} />
    <//>
    ${!!graph?.omissions.length && html`<${Notice} tone="warn">${graph.omissions.map((it) => html`<p>${it}</p>`)}<//>`}
    ${graph?.isPartial && html`<${Notice} tone="warn">There is more than one picture can hold. Search, or choose a node, to see the rest.<//>`}
    <section class="card" aria-label="Topology">
      <${ExplainForm}>
        <${Field} label="Exchange" name="exchange" value=${exchange} placeholder="(default exchange)" list="exchanges" />
        <datalist id="exchanges">${exchanges.map((it) => html`<option value=${it.name} />`)}</datalist>
      <//>
      ${explanation && html`<div class="padded"><${Verdict} explanation=${explanation} vhost=${vhost} /></div>`}
      ${loaded(live, ({ graph }) => (graph.nodes.size ? html`<${Diagram} graph=${graph} vhost=${vhost} />` : empty))}
    </section>
    ${
      explanation &&
      html`
      <${Card} title="Hop by hop"><div class="padded"><${Hops} explanation=${explanation} vhost=${vhost} /></div><//>`
    }`;
}
