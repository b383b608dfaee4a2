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
import { dependents } from "../parts/dependents.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { table } from "../parts/listing.js";
import { PublishButton } from "../parts/publish.js";
import { Redrive } from "../parts/redrive.js";
import { Tap } from "../parts/tap.js";
import { oldest, TimeInQueue } from "../parts/time-in-queue.js";
import { link, linkBack } from "../route.js";
import { CONSUMER_COLUMNS, consumerIdentity } from "./consumers.js";
import { PublisherList } from "./publishers.js";

/** @import { Dependents, Named, Queue as Record, Table } from "../records.js" */

const CONSUMERS_SHOWN = 10;

/** @type {(queue: Record, states: ("ready" | "unacknowledged" | "delayed")[]) => unknown} */
function losses(queue, states) {
  if (queue.messages === undefined) return html`<p>How many messages it has is not known now.</p>`;
  const counts = states.map((it) => queue[`messages_${it}`] ?? 0);
  const parts = states.map((it, at) => `${count(counts[at])} ${it}`).join(", ");
  return html`<p><b>${plural(
    counts.reduce((one, other) => one + other),
    "message",
  )} will go</b>: ${parts}.</p>`;
}

/** @param {Named} queue */
const askToPurge = (queue) =>
  ask({
    title: "Purge this queue?",
    subject: queue,
    preview: {
      /** @type {() => Promise<Record>} */
      load: () => get(queuePath(queue)),
      show: (it) => html`
        ${losses(it, ["ready", "delayed"])}
        ${!!it.messages_delayed && html`<p>A delayed message waits for a retry, or for a dead-letter queue to take it.</p>`}
        ${it.messages_unacknowledged > 0 && html`<p>${plural(it.messages_unacknowledged, "unacknowledged message")} will stay.</p>`}`,
    },
    body: html`<p>This cannot be undone.</p>`,
    verb: "Purge queue",
    destroys: true,
    act: () => call("DELETE", `${queuePath(queue)}/contents`).then(() => "The queue was purged."),
  });

/** @param {Named} queue */
const askToRemove = (queue) =>
  askToDelete({
    kind: "queue",
    subject: queue,
    target: queuePath(queue),
    preview: {
      /** @type {() => Promise<[Record, Dependents]>} */
      load: () => Promise.all([get(queuePath(queue)), get(`${queuePath(queue)}/dependents`)]),
      show: ([it, facts]) => html`
        ${losses(it, ["ready", "unacknowledged", "delayed"])}
        <p>It has ${plural(facts.bindings, "binding")}${it.consumers !== undefined && ` and ${plural(it.consumers, "consumer")}`}.</p>
        ${dependents(facts)}`,
    },
    back: linkBack("queues"),
  });

/** @param {Table} entries */
const orNone = (entries = {}) => (Object.keys(entries).length ? pairs(entries) : faint("none"));

/** @param {{ queue: Record }} props */
function Details({ queue }) {
  const consumers = (queue.consumer_details ?? []).toSorted(
    (one, other) => other.longest_unacknowledged_ms - one.longest_unacknowledged_ms,
  );
  const more =
    consumers.length > CONSUMERS_SHOWN &&
    html`<a href=${link("consumers", { vhost: queue.vhost, search: queue.name })}>All ${count(consumers.length)}</a>`;
  return html`
    <${Card} title="Consumers" aside=${more}>
      ${
        consumers.length
          ? table(CONSUMER_COLUMNS, consumers.slice(0, CONSUMERS_SHOWN), consumerIdentity)
          : html`<${Empty} icon="inbox" title="No consumers">Messages wait here until one subscribes.<//>`
      }
    <//>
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
    <//>`;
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
      ? "This queue has stopped, as its files are damaged. The broker's log says where, and “leveret check --repair” keeps what is sound."
      : `No node runs this queue now. Down or behind: ${missing || queue.node}.`;
  return html`<${Notice}>${text}<//>`;
}

/** @param {Named} named */
export function Queue(named) {
  const { vhost, name } = named;
  const source = queuePath(named);
  /** @type {import("../live.js").Live<Record>} */
  const live = useLive(source, () => get(source));
  return loaded(live, (queue) => {
    const [may, isRunning] = [queue.user_rights, queue.state === "running"];
    // Only its own connection may use an exclusive queue, and a stream gives up no messages.
    const canRead = may.read && isRunning && !queue.exclusive;
    const canTake = canRead && queue.type !== "stream";
    return html`
      <${Heading} title=${name} parent=${["Queues", "queues"]} about=${html`${features(queue)} in virtual host ${printable(vhost)}`}>
        <a class="button" href=${link("topology", { vhost, queue: name })}>Show in topology</a>
        ${may.publish && isRunning && html`<${PublishButton} exchange=${{ vhost, name: "" }} routingKey=${name} />`}
        ${canTake && html`<${Button} look="risky" onClick=${() => askToPurge(named)}>Purge<//>`}
        ${may.configure && !queue.exclusive && html`<${Button} look="risky" icon="trash" onClick=${() => askToRemove(named)}>Delete<//>`}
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
        Activity: () => html`<${Trends} source=${source} /><${Details} queue=${queue} />`,
        Publishers: () => html`<${PublisherList} source="${source}/publishers" />`,
        Browse: canRead && (() => html`<${Browse} source=${source} vhost=${vhost} />`),
        Tap: canRead && (() => html`<${Tap} source=${source} vhost=${vhost} />`),
        "Time in queue": () => html`<${TimeInQueue} queue=${queue} />`,
        Redrive: canTake && may.publish && (() => html`<${Redrive} queue=${named} />`),
        Bindings: () => html`<${Bindings} into="queue" of=${queue} />`,
      }} />`;
  });
}
