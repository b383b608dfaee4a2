// The list of consumers. One that hangs comes first.

import { currentUser, hasTag } from "../api.js";
import { count, duration, printable } from "../format.js";
import { html } from "../html.js";
import { badge, entity, faint, figure, Heading } from "../parts/basics.js";
import { clientLink, clientName } from "../parts/clients.js";
import { Listing } from "../parts/listing.js";
import { vhostColumn } from "../parts/vhosts.js";

/** @import { Consumer } from "../records.js" */
/** @typedef {import("../parts/listing.js").Column<Consumer>} Column */

/** @param {Consumer} it */
export const consumerIdentity = (it) => [it.channel_details.name, it.consumer_tag];

/** @param {Consumer} it */
function state(it) {
  if (!it.active) return badge("waiting");
  const isFull = it.prefetch_count > 0 && it.messages_unacknowledged >= it.prefetch_count;
  return isFull ? badge("prefetch full", "warn") : badge("active", "good");
}

/** @param {Consumer} it Everybody in its virtual host sees it, but not everybody its connection. */
function client(it) {
  const { user, connection_name } = it.channel_details;
  return hasTag("monitoring") || user === currentUser.value?.name
    ? clientLink(it, connection_name)
    : html`<span class="name">${printable(clientName(it, connection_name))}</span>`;
}

/** @type {Column[]} */
export const CONSUMER_COLUMNS = [
  { label: "Client", sort: "user_provided_name", cell: client },
  {
    label: "Tag",
    sort: "consumer_tag",
    cell: (it) => html`<code>${printable(it.consumer_tag)}</code>`,
  },
  { label: "User", sort: "channel_details.user", cell: (it) => printable(it.channel_details.user) },
  { label: "State", sort: "active", cell: state },
  {
    label: "Prefetch",
    sort: "prefetch_count",
    isNumber: true,
    cell: (it) => (it.prefetch_count ? count(it.prefetch_count) : faint("unlimited")),
  },
  {
    label: "Unacked",
    sort: "messages_unacknowledged",
    isNumber: true,
    cell: (it) => (it.ack_required ? figure(it.messages_unacknowledged) : faint("no acks")),
  },
  {
    label: "Held for",
    sort: "longest_unacknowledged_ms",
    isNumber: true,
    cell: (it) =>
      it.messages_unacknowledged ? duration(it.longest_unacknowledged_ms) : faint("–"),
  },
];

export function Consumers() {
  const [first, ...rest] = CONSUMER_COLUMNS;
  /** @type {Column[]} */
  const columns = [
    first,
    {
      label: "Queue",
      sort: "queue.name",
      cell: (it) => entity("queue", it.queue.vhost, it.queue.name),
    },
    ...vhostColumn("queue.vhost"),
    ...rest,
  ];
  return html`
    <${Heading} title="Consumers" about="“Held for” is how long a consumer has had its oldest unacked message." />
    <${Listing} noun="consumers" icon="inbox" source="consumers" inVhost="consumers/*"
      searchIn="consumer_tag,queue.name,channel_details.user,user_provided_name" columns=${columns}
      identity=${consumerIdentity} firstOrder=${{ sort: "longest_unacknowledged_ms", reverse: true }}>
      A consumer appears here when a client subscribes to a queue.
    <//>`;
}
