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
  ifKnown,
  loaded,
  Notice,
  pairs,
  Stats,
  Tabs,
} from "../parts/basics.js";
import { Bindings } from "../parts/bindings.js";
import { Browse } from "../parts/browse.js";
import { Trends } from "../parts/chart.js";
import { missingCopies } from "../parts/cluster.js";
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
    effect:
      queue.messages === undefined
        ? "How many messages it has is not known now."
        : `It has ${plural(queue.messages, "message")} and ${plural(queue.consumers, "consumer")}.`,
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
          [
            "Runs on",
            queue.core === undefined ? faint("none") : `core ${queue.core} of ${queue.node}`,
          ],
          ["Copies", (queue.members ?? [queue.node]).join(", ")],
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

/** @param {Record} queue */
function trouble(queue) {
  const missing = missingCopies(queue).join(", ");
  if (queue.state === "running")
    return (
      missing &&
      html`<${Notice} tone="warn">This queue lacks a copy. Down or behind: ${missing}.<//>`
    );
  const text =
    queue.state === "stopped"
      ? "This queue has stopped. The broker's log says why."
      : `No node runs this queue now. Down or behind: ${missing || queue.node}.`;
  return html`<${Notice}>${text}<//>`;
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
    ${trouble(queue)}
    <${Stats} all=${[
      ["Ready", ifKnown(queue.messages_ready, count)],
      ["Unacked", ifKnown(queue.messages_unacknowledged, count)],
      ["Delayed", ifKnown(queue.messages_delayed, count)],
      ["Oldest message", oldest(queue)],
      ["Size", ifKnown(queue.message_bytes, bytes)],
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
