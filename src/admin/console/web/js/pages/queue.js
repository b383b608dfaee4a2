// One queue.

import { call, get, queuePath } from "../api.js";
import { bytes, count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import {
  Button,
  Card,
  Empty,
  Facts,
  faint,
  features,
  Heading,
  loaded,
  Notice,
  pairs,
  Stats,
  Tabs,
} from "../parts/basics.js";
import { Bindings } from "../parts/bindings.js";
import { Browse } from "../parts/browse.js";
import { Trends } from "../parts/chart.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { table } from "../parts/listing.js";
import { PublishButton } from "../parts/publish.js";
import { Redrive } from "../parts/redrive.js";
import { oldest, TimeInQueue } from "../parts/time-in-queue.js";
import { link } from "../route.js";
import { CONSUMER_COLUMNS } from "./consumers.js";

/** @import { Named, Queue as Record, Table } from "../records.js" */

const CONSUMERS_SHOWN = 10;

/** @param {Record} queue */
const askToPurge = (queue) =>
  ask({
    title: "Purge this queue?",
    body: html`
      <p class="subject">${printable(queue.name)}</p>
      <p>Every ready message is discarded: ${count(queue.messages_ready)} at present. This cannot be undone.</p>`,
    verb: "Purge queue",
    destroys: true,
    act: () => call("DELETE", `${queuePath(queue)}/contents`).then(() => "The queue was purged."),
  });

/** @param {Record} queue */
const askToRemove = (queue) =>
  askToDelete({
    kind: "queue",
    name: queue.name,
    target: queuePath(queue),
    effect: `It has ${plural(queue.messages, "message")} and ${plural(queue.consumers, "consumer")}.`,
    back: link("queues"),
  });

/** @param {Table} entries */
const orNone = (entries = {}) => (Object.keys(entries).length ? pairs(entries) : faint("none"));

/** @param {{ queue: Record }} props */
function Details({ queue }) {
  const consumers = queue.consumer_details ?? [];
  const more =
    consumers.length > CONSUMERS_SHOWN &&
    html`<a href=${link("consumers", { vhost: queue.vhost, search: queue.name })}>All ${count(consumers.length)}</a>`;
  return html`
    <div class="columns">
      <${Card} title="Settings">
        <${Facts} all=${[
          ["Arguments", orNone(queue.arguments)],
          ["From policies", orNone(queue.effective_policy_definition)],
          ["Durable", queue.durable ? "yes" : "no"],
          ["Runs on", `core ${queue.core}`],
        ]} />
      <//>
      <${Card} title="Consumers" aside=${more}>
        ${
          consumers.length
            ? table(CONSUMER_COLUMNS, consumers.slice(0, CONSUMERS_SHOWN))
            : html`<${Empty} icon="inbox" title="No consumers">Messages wait here until one subscribes.<//>`
        }
      <//>
    </div>`;
}

/** @param {Named} named */
export function Queue(named) {
  const { vhost, name } = named;
  /** @type {import("../live.js").Live<Record>} */
  const live = useLive(queuePath(named), () => get(queuePath(named)));
  return loaded(
    live,
    (queue) => html`
    <${Heading} title=${name} parent="Queues" about=${html`${features(queue)} in virtual host ${printable(vhost)}`}>
      <a class="button" href=${link("topology", { vhost, queue: name })}>Show in topology</a>
      <${PublishButton} exchange=${{ vhost, name: "" }} routingKey=${name} />
      <${Button} look="risky" onClick=${() => askToPurge(queue)}>Purge<//>
      <${Button} look="risky" icon="trash" onClick=${() => askToRemove(queue)}>Delete<//>
    <//>
    ${queue.state !== "running" && html`<${Notice}>This queue has stopped. The broker's log says why.<//>`}
    <${Stats} all=${[
      ["Ready", count(queue.messages_ready)],
      ["Unacked", count(queue.messages_unacknowledged)],
      ["Delayed", count(queue.messages_delayed)],
      ["Oldest message", oldest(queue)],
      ["Size", bytes(queue.message_bytes)],
    ]} />
    <${Tabs} all=${{
      Activity: () => html`<${Trends} source=${queuePath(named)} /><${Details} queue=${queue} />`,
      Browse: () => html`<${Browse} source=${queuePath(named)} vhost=${vhost} />`,
      "Time in queue": () => html`<${TimeInQueue} queue=${queue} />`,
      Redrive: () => html`<${Redrive} queue=${queue} />`,
      Bindings: () => html`<${Bindings} kind="queue" of=${queue} />`,
    }} />`,
  );
}
