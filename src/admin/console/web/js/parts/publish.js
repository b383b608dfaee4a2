// Publishing a test message.

import { call, exchangePath } from "../api.js";
import { exchangeName } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button } from "./basics.js";
import { ask } from "./dialog.js";
import { Check, Field } from "./form.js";

/** @param {{ exchange: import("../records.js").Named, routingKey?: string }} props */
export function PublishButton({ exchange, routingKey }) {
  const body = html`
    ${routingKey === undefined && html`<${Field} label="Routing key" name="routing_key" />`}
    <${Field} label="Body" name="payload" rows=${5} />
    <div class="fields">
      <${Field} label="Written as" name="payload_encoding" options=${[["string", "Text"], ["base64", "Base64"]]} />
      <${Field} label="Content type" name="content_type" placeholder="None" />
    </div>
    <${Field} label="Headers" name="headers" rows=${2} placeholder="None" hint='JSON, such as {"count": 5}.' />
    <${Check} label="Persistent" name="persistent" checked />`;
  /** @param {import("./form.js").Values} values */
  async function act({
    routing_key,
    payload,
    payload_encoding,
    content_type,
    headers,
    persistent,
  }) {
    const properties = {
      delivery_mode: persistent ? 2 : 1,
      content_type: content_type || undefined,
      headers: headers ? parseTable("Headers", headers) : undefined,
    };
    const message = {
      routing_key: routingKey ?? routing_key,
      payload,
      payload_encoding,
      properties,
    };
    const { routed } = await call("POST", `${exchangePath(exchange)}/publish`, message);
    if (!routed) throw new Error("The message reached no queue. “Explain a route” can tell why.");
    return "The message was published.";
  }
  const subject = { name: routingKey ?? exchangeName(exchange.name), vhost: exchange.vhost };
  const open = () => ask({ title: "Publish a message", subject, body, verb: "Publish", act });
  return html`<${Button} icon="send" onClick=${open}>Publish<//>`;
}
