// The bindings into a queue, and into or out of an exchange.

import { call, exchangePath, get, path, queuePath } from "../api.js";
import { exchangeName } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button, badge, entity, Facts, faint, pairs, routingKey } from "./basics.js";
import { dependents } from "./dependents.js";
import { ask, askToDelete } from "./dialog.js";
import { Field, TableField } from "./form.js";
import { Listing } from "./listing.js";

/** @import { Binding, Named } from "../records.js" */

/** @type {(vhost: string, ends: Record<string, string> | Binding) => string} */
const between = (vhost, { source, destination_type, destination }) =>
  path`bindings/${vhost}/e/${source}/${destination_type[0]}/${destination}`;

/** @type {(into: string | undefined, it: Named) => void} */
function askToBind(into, { vhost, name }) {
  const ends = into ? { destination: name, destination_type: into } : { source: name };
  const otherEnd = into
    ? html`<${Field} label="From exchange" name="source" required />`
    : html`
        <div class="fields">
          <${Field} label="To" name="destination_type" options=${["queue", "exchange"]} />
          <${Field} label="Named" name="destination" required />
        </div>`;
  ask({
    title: "Add a binding",
    subject: { name, vhost },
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

/** @type {(vhost: string, binding: Binding) => void} */
function askToUnbind(vhost, it) {
  const target = between(vhost, it) + path`/${it.properties_key ?? ""}`;
  const hasArguments = Object.keys(it.arguments).length > 0;
  askToDelete({
    kind: "binding",
    subject: { name: `${exchangeName(it.source)} → ${it.destination}`, vhost },
    target,
    preview: {
      load: () => get(`${target}/dependents`),
      show: (facts) => html`
        <${Facts} all=${[
          ["Routing key", routingKey(it.routing_key)],
          ["Arguments", hasArguments ? pairs(it.arguments) : faint("none")],
        ]} />
        <p>Messages will no longer take this route.</p>
        ${dependents(facts)}`,
    },
  });
}

/**
 * @param {object} props
 * @param {Named & { user_rights: import("../records.js").Rights }} props.of
 * @param {"queue" | "exchange"} [props.into] What `of` is, if the bindings lead to it.
 */
export function Bindings({ of, into }) {
  const { vhost } = of;
  const mayChange = of.name && of.user_rights[into ? "write" : "read"];
  /** @type {import("./listing.js").Column<Binding>[]} */
  const columns = [
    into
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
        mayChange &&
        it.source &&
        html`<${Button} look="plain" icon="trash" label="Delete binding" onClick=${() => askToUnbind(vhost, it)} />`,
    },
  ];
  const source =
    into === "queue"
      ? `${queuePath(of)}/bindings`
      : `${exchangePath(of)}/bindings/${into ? "destination" : "source"}`;
  /** @param {Binding} it */
  const identity = (it) => [it.source, it.destination_type, it.destination, it.properties_key];
  return html`
    <${Listing} noun="bindings" icon="split" source=${source} columns=${columns} identity=${identity}
      searchIn="routing_key,${into ? "source" : "destination"}"
      action=${mayChange && html`<${Button} icon="plus" onClick=${() => askToBind(into, of)}>Add binding<//>`}>
      ${into ? "No exchange is bound to send here." : "Nothing is bound to this exchange yet."}
    <//>`;
}
