// The list of connections, and one connection with its channels.

import { call, get, path } from "../api.js";
import { ago, bytes, count, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import {
  Button,
  badge,
  Card,
  Facts,
  faint,
  figure,
  Heading,
  loaded,
  nameLink,
  Stats,
} from "../parts/basics.js";
import { ask } from "../parts/dialog.js";
import { Listing } from "../parts/listing.js";
import { vhostColumn } from "../parts/vhosts.js";
import { go, link } from "../route.js";
import { rateColumn } from "./queues.js";

/** @import { Channel, Connection as Record, Rate } from "../records.js" */
/** @import { Column } from "../parts/listing.js" */

/** @param {Rate} [it] */
const flow = (it) => (it?.rate ? `${bytes(it.rate)}/s` : faint("0 B/s"));
/** @param {Record} it */
const state = (it) => badge(it.state, it.state === "running" ? "good" : "warn");
/** @param {Record} it A client may send any type for its name. */
const title = (it) =>
  (typeof it.user_provided_name === "string" && it.user_provided_name) || it.name;

export function Connections() {
  /** @type {Column<Record>[]} */
  const columns = [
    {
      label: "Name",
      sort: "name",
      cell: (it) => nameLink(link(path`connections/${it.name}`), title(it)),
    },
    { label: "From", sort: "peer_host", cell: (it) => it.name.split(" ")[0] },
    ...vhostColumn(),
    { label: "User", sort: "user", cell: (it) => printable(it.user) },
    { label: "State", sort: "state", cell: (it) => html`${state(it)} ${it.ssl && badge("TLS")}` },
    { label: "Channels", sort: "channels", isNumber: true, cell: (it) => figure(it.channels) },
    {
      label: "From client",
      sort: "recv_oct_details.rate",
      isNumber: true,
      cell: (it) => flow(it.recv_oct_details),
    },
    {
      label: "To client",
      sort: "send_oct_details.rate",
      isNumber: true,
      cell: (it) => flow(it.send_oct_details),
    },
    { label: "Opened", sort: "connected_at", isNumber: true, cell: (it) => ago(it.connected_at) },
  ];
  return html`
    <${Heading} title="Connections" />
    <${Listing} noun="connections" icon="plug" source="connections" inVhost="vhosts/*/connections"
      searchIn="name,user,user_provided_name" columns=${columns}>
      Clients appear here while they are connected.
    <//>`;
}

/** @type {Column<Channel>[]} */
const CHANNEL_COLUMNS = [
  { label: "Channel", sort: "number", cell: (it) => it.number },
  {
    label: "Mode",
    cell: (it) => badge(it.confirm ? "confirms" : it.transactional ? "transactions" : "plain"),
  },
  {
    label: "Consumers",
    sort: "consumer_count",
    isNumber: true,
    cell: (it) => figure(it.consumer_count),
  },
  {
    label: "Prefetch",
    sort: "prefetch_count",
    isNumber: true,
    cell: (it) => figure(it.prefetch_count),
  },
  {
    label: "Unacked",
    sort: "messages_unacknowledged",
    isNumber: true,
    cell: (it) => figure(it.messages_unacknowledged),
  },
  rateColumn("Published", "publish"),
  rateColumn("Delivered", "deliver_get"),
];

/** @param {{ name: string }} props */
export function Connection({ name }) {
  const target = path`connections/${name}`;
  /** @type {import("../live.js").Live<Record>} */
  const live = useLive(target, () => get(target));
  const askToClose = () =>
    ask({
      title: "Close this connection?",
      body: html`<p class="subject">${name}</p><p>Its unacked messages are requeued, and its exclusive queues deleted.</p>`,
      verb: "Close connection",
      destroys: true,
      async act() {
        await call("DELETE", target);
        go(link("connections"));
        return "The connection was closed.";
      },
    });
  return loaded(
    live,
    (it) => html`
    <${Heading} title=${title(it)} parent="Connections"
      about=${html`${state(it)} ${printable(it.user)} in virtual host ${printable(it.vhost)} · ${name}`}>
      <${Button} look="risky" icon="x" onClick=${askToClose}>Close<//>
    <//>
    <${Stats} all=${[
      ["From client", flow(it.recv_oct_details)],
      ["To client", flow(it.send_oct_details)],
      ["Opened", ago(it.connected_at)],
      ["Heartbeat", it.timeout ? `${count(it.timeout)} s` : "off"],
      ["Core", it.core, it.node],
    ]} />
    <${Listing} noun="channels" icon="plug" source="${target}/channels" columns=${CHANNEL_COLUMNS}>
      The client has not opened one.
    <//>
    <${Card} title="Client properties">
      <${Facts} all=${Object.entries(it.client_properties).map(([key, value]) => [
        printable(key),
        printable(typeof value === "string" ? value : JSON.stringify(value, null, 1)),
      ])} />
    <//>`,
  );
}
