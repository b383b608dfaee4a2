// The list of consumers.

import { path } from "../api.js";
import { count, printable } from "../format.js";
import { html } from "../html.js";
import { badge, entity, faint, Heading, nameLink } from "../parts/basics.js";
import { Listing } from "../parts/listing.js";
import { vhostColumn } from "../parts/vhosts.js";
import { link } from "../route.js";

/** @typedef {import("../parts/listing.js").Column<import("../records.js").Consumer>} Column */

/** @type {Column[]} */
export const CONSUMER_COLUMNS = [
  {
    label: "Tag",
    sort: "consumer_tag",
    cell: (it) =>
      nameLink(link(path`connections/${it.channel_details.connection_name}`), it.consumer_tag),
  },
  {
    label: "State",
    sort: "active",
    cell: (it) => (it.active ? badge("active", "good") : badge("waiting")),
  },
  { label: "Acks", sort: "ack_required", cell: (it) => (it.ack_required ? "manual" : "automatic") },
  {
    label: "Prefetch",
    sort: "prefetch_count",
    isNumber: true,
    cell: (it) => (it.prefetch_count ? count(it.prefetch_count) : faint("unlimited")),
  },
];

export function Consumers() {
  const [tag, ...rest] = CONSUMER_COLUMNS;
  /** @type {Column[]} */
  const columns = [
    tag,
    {
      label: "Queue",
      sort: "queue.name",
      cell: (it) => entity("queue", it.queue.vhost, it.queue.name),
    },
    ...vhostColumn("queue.vhost"),
    {
      label: "User",
      sort: "channel_details.user",
      cell: (it) => printable(it.channel_details.user),
    },
    ...rest,
  ];
  return html`
    <${Heading} title="Consumers" />
    <${Listing} noun="consumers" icon="inbox" source="consumers" inVhost="consumers/*"
      searchIn="consumer_tag,queue.name,channel_details.user" columns=${columns}>
      A consumer appears here when a client subscribes to a queue.
    <//>`;
}
