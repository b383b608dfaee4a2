// The list of queues.

import { create, queuePath } from "../api.js";
import { checkName, checkTargets } from "../checks.js";
import { rateOf } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import {
  Button,
  badge,
  entity,
  faint,
  features,
  figure,
  Heading,
  ifKnown,
  rate,
} from "../parts/basics.js";
import { copiesBadge } from "../parts/cluster.js";
import { ask } from "../parts/dialog.js";
import { Check, Field, TableField } from "../parts/form.js";
import { Listing } from "../parts/listing.js";
import { oldest } from "../parts/time-in-queue.js";
import { VhostField, vhostColumn } from "../parts/vhosts.js";
import { linkTo } from "../route.js";

const USUAL_ARGUMENTS = {
  "x-message-ttl": 60000,
  "x-max-length": 100000,
  "x-dead-letter-exchange": "",
  "x-dead-letter-routing-key": "",
  "x-max-priority": 5,
  "x-single-active-consumer": true,
};

const askToCreate = () =>
  ask({
    title: "New queue",
    verb: "Create queue",
    body: html`
      <${Field} label="Name" name="name" required />
      <div class="fields">
        <${VhostField} />
        <${Field} label="Type" name="type" options=${[["", "The virtual host's default"], "classic", "quorum", "stream"]} />
        <${Check} label="Durable" name="durable" checked />
        <${Check} label="Delete when unused" name="auto_delete" />
      </div>
      <${TableField} label="Arguments" name="arguments" usual=${USUAL_ARGUMENTS} />`,
    async act({ vhost, name, type, durable, auto_delete, arguments: typed }) {
      const properties = { type, durable: !!durable, auto_delete: !!auto_delete };
      const given = parseTable("Arguments", typed);
      if (type && (given["x-queue-type"] ?? type) !== type) {
        throw new Error(`The type is ${type}, but the argument x-queue-type names another.`);
      }
      checkName(name);
      await checkTargets(vhost, given, name);
      await create(queuePath({ vhost, name }), { ...properties, arguments: given });
      return ["The queue was created.", linkTo("queue", { vhost, name })];
    },
  });

/**
 * A column for one of the rates in `message_stats`.
 * @param {string} label
 * @param {string} name
 * @returns {import("../parts/listing.js").Column<{ message_stats?: import("../records.js").Stats }>}
 */
export const rateColumn = (label, name) => ({
  label,
  sort: `message_stats.${name}_details.rate`,
  isNumber: true,
  cell: (it) => (it.message_stats ? rate(rateOf(it.message_stats, name)) : faint("–")),
});

/** @type {(label: string, name: string) => import("../parts/listing.js").Column<any>} */
export const countColumn = (label, name) => ({
  label,
  sort: name,
  isNumber: true,
  cell: (it) => ifKnown(it[name], figure),
});

export function Queues() {
  /** @type {import("../parts/listing.js").Column<import("../records.js").Queue>[]} */
  const columns = [
    { label: "Name", sort: "name", cell: (it) => entity("queue", it.vhost, it.name) },
    ...vhostColumn(),
    {
      label: "Type",
      sort: "type",
      cell: (it) =>
        it.state === "running" ? html`${features(it)} ${copiesBadge(it)}` : badge(it.state, "bad"),
    },
    countColumn("Total", "messages"),
    countColumn("Ready", "messages_ready"),
    countColumn("Unacked", "messages_unacknowledged"),
    countColumn("Delayed", "messages_delayed"),
    { label: "Oldest", sort: "oldest_message_age_ms", isNumber: true, cell: oldest },
    countColumn("Consumers", "consumers"),
    rateColumn("In", "publish"),
    rateColumn("Out", "deliver_get"),
  ];
  return html`
    <${Heading} title="Queues"><${Button} look="primary" icon="plus" onClick=${askToCreate}>New queue<//><//>
    <${Listing} noun="queues" icon="layers" source="queues" inVhost="queues/*" columns=${columns}>
      A queue appears here as soon as a client declares it, or you create it.
    <//>`;
}
