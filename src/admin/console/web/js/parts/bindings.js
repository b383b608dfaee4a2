// The bindings into a queue or out of an exchange.

import { call, exchangePath, path, queuePath } from "../api.js";
import { exchangeName } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button, badge, entity, pairs, routingKey } from "./basics.js";
import { ask, askToDelete } from "./dialog.js";
import { Field, TableField } from "./form.js";
import { Listing } from "./listing.js";

/** @import { Binding, Named } from "../records.js" */

/** @type {(vhost: string, ends: Record<string, string> | Binding) => string} */
const between = (vhost, { source, destination_type, destination }) =>
  path`bindings/${vhost}/e/${source}/${destination_type[0]}/${destination}`;

/** @type {(kind: string, it: Named) => void} */
function askToBind(kind, { vhost, name }) {
  const ends = kind === "queue" ? { destination: name, destination_type: kind } : { source: name };
  const otherEnd =
    kind === "queue"
      ? html`<${Field} label="From exchange" name="source" required />`
      : html`
        <div class="fields">
          <${Field} label="To" name="destination_type" options=${["queue", "exchange"]} />
          <${Field} label="Named" name="destination" required />
        </div>`;
  ask({
    title: "Add a binding",
    verb: "Bind",
    body: html`
      ${otherEnd}
      <${Field} label="Routing key" name="routing_key" />
      <${TableField} label="Arguments" name="arguments" usual=${{ "x-match": "all" }} />`,
    async act(values) {
      const request = {
        routing_key: values.routing_key,
        arguments: parseTable("Arguments", values.arguments),
      };
      await call("POST", between(vhost, Object.assign(values, ends)), request);
      return "The binding was added.";
    },
  });
}

/** @param {{ kind: "queue" | "exchange", of: Named }} props */
export function Bindings({ kind, of }) {
  const { vhost } = of;
  /** @param {Binding} it */
  const unbind = (it) =>
    askToDelete({
      kind: "binding",
      name: `${exchangeName(it.source)} → ${it.destination} (${it.routing_key})`,
      target: between(vhost, it) + path`/${it.properties_key ?? ""}`,
      effect: "Messages will no longer take this route.",
    });
  /** @type {import("./listing.js").Column<Binding>[]} */
  const columns = [
    kind === "queue"
      ? { label: "From", sort: "source", cell: (it) => entity("exchange", vhost, it.source) }
      : {
          label: "To",
          sort: "destination",
          cell: (it) =>
            html`${badge(it.destination_type)} ${entity(it.destination_type, vhost, it.destination)}`,
        },
    { label: "Routing key", sort: "routing_key", cell: (it) => routingKey(it.routing_key) },
    { label: "Arguments", cell: (it) => pairs(it.arguments) },
    {
      label: "",
      isNumber: true,
      cell: (it) =>
        it.source &&
        html`<${Button} look="plain" icon="trash" label="Delete binding" onClick=${() => unbind(it)} />`,
    },
  ];
  const source =
    kind === "queue" ? `${queuePath(of)}/bindings` : `${exchangePath(of)}/bindings/source`;
  return html`
    <${Listing} noun="bindings" icon="split" source=${source} columns=${columns}
      searchIn="routing_key,${kind === "queue" ? "source" : "destination"}"
      action=${of.name && html`<${Button} icon="plus" onClick=${() => askToBind(kind, of)}>Add binding<//>`}>
      Nothing is bound to this exchange yet.
    <//>`;
}
