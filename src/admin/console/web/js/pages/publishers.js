// The channels that publish. One that floods comes first.

import { hasTag } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { badge, entity, figure, Heading } from "../parts/basics.js";
import { channelRateColumn, clientLink } from "../parts/clients.js";
import { Listing } from "../parts/listing.js";
import { vhostColumn } from "../parts/vhosts.js";

const DOUBT = html`
  <span title="It publishes to many queues, and its latest exchange leads to this one.">${badge("perhaps", "warn")}</span>`;

/** @param {{ source: string, inVhost?: string }} props */
export function PublisherList({ source, inVhost }) {
  const rate = channelRateColumn("Publishing", "publish");
  /** @type {import("../parts/listing.js").Column<import("../records.js").Channel>[]} */
  const columns = [
    {
      label: "Client",
      sort: "user_provided_name",
      cell: (it) =>
        html`${clientLink(it, it.connection_details.name)} ${it.certain === false && DOUBT}`,
    },
    { label: "Channel", cell: (it) => it.number },
    ...(inVhost ? vhostColumn() : []),
    { label: "User", sort: "user", cell: (it) => printable(it.user) },
    {
      label: "Latest exchange",
      sort: "latest_exchange",
      cell: (it) =>
        it.latest_exchange !== undefined && entity("exchange", it.vhost, it.latest_exchange),
    },
    rate,
    {
      label: "Published",
      sort: "message_stats.publish",
      isNumber: true,
      cell: (it) => figure(it.message_stats?.publish),
    },
    {
      label: "Unconfirmed",
      sort: "messages_unconfirmed",
      isNumber: true,
      cell: (it) => figure(it.messages_unconfirmed),
    },
  ];
  return html`
    <${Listing} noun="publishers" icon="send" source=${source} inVhost=${inVhost} columns=${columns}
      searchIn="name,user,user_provided_name,latest_exchange" firstOrder=${{ sort: rate.sort, reverse: true }}>
      An open channel appears here once it has published.
    <//>
    <p class="faint">
      The figures count all that a channel publishes, to any queue.${!hasTag("monitoring") && " You see only your own clients."}
    </p>`;
}

export const Publishers = () => html`
  <${Heading} title="Publishers" />
  <${PublisherList} source="publishers" inVhost="publishers/*" />`;
