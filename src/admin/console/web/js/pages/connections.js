// The list of connections, and one connection with its channels.

import { asBytes, call, currentUser, get, hasTag, path } from "../api.js";
import { ago, count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, badge, Card, Facts, figure, Heading, loaded, Stats } from "../parts/basics.js";
import { channelRateColumn, clientLink, clientName, traffic } from "../parts/clients.js";
import { ask } from "../parts/dialog.js";
import { Field } from "../parts/form.js";
import { Listing } from "../parts/listing.js";
import { vhostColumn } from "../parts/vhosts.js";
import { linkBack } from "../route.js";

/** @import { Channel, Connection as Record } from "../records.js" */
/** @import { Column } from "../parts/listing.js" */

/** @param {Record} it */
const state = (it) => badge(it.state, it.state === "running" ? "good" : "warn");

export function Connections() {
  /** @type {Column<Record>[]} */
  const columns = [
    {
      label: "Name",
      sort: "name",
      cell: (it) => clientLink(it, it.name),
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
      cell: (it) => traffic(it, "recv"),
    },
    {
      label: "To client",
      sort: "send_oct_details.rate",
      isNumber: true,
      cell: (it) => traffic(it, "send"),
    },
    { label: "Opened", sort: "connected_at", isNumber: true, cell: (it) => ago(it.connected_at) },
  ];
  return html`
    <${Heading} title="Connections" />
    <${Listing} noun="connections" icon="plug" source="connections" inVhost="vhosts/*/connections"
      searchIn="name,user,user_provided_name" columns=${columns}>
      Clients appear here while they are connected.
    <//>
    ${!hasTag("monitoring") && html`<p class="faint">You see only your own clients.</p>`}`;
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
  channelRateColumn("Published", "publish"),
  channelRateColumn("Delivered", "deliver_get"),
];

/** @type {(connection: Record, target: string) => void} */
const askToClose = (connection, target) =>
  ask({
    title: "Close this connection?",
    subject: { name: clientName(connection, connection.name), vhost: connection.vhost },
    preview: {
      /** @type {() => Promise<Channel[]>} */
      load: () => get(`${target}/channels?columns=consumer_count,messages_unacknowledged`),
      show(channels) {
        /** @param {"consumer_count" | "messages_unacknowledged"} figure */
        const sum = (figure) => channels.reduce((total, it) => total + it[figure], 0);
        return html`
          <${Facts} all=${[["User", printable(connection.user)], ["Socket", connection.name]]} />
          <p>This ends ${plural(sum("consumer_count"), "consumer")} and requeues
            ${" "}${plural(sum("messages_unacknowledged"), "unacked message")}.</p>
          <p>Its exclusive queues are deleted with their messages. So is an auto-delete queue that loses its last consumer.</p>`;
      },
    },
    body: html`<${Field} label="Reason" name="reason" maxlength="200" hint="The client is told this." />`,
    verb: "Close connection",
    destroys: true,
    async act({ reason }) {
      await call("DELETE", target, undefined, reason ? { "x-reason": asBytes(reason) } : {});
      return ["The connection was closed.", linkBack("connections")];
    },
  });

/** @param {Record} it */
const mayClose = (it) => hasTag("administrator") || it.user === currentUser.value?.name;

/** @param {{ name: string }} props */
export function Connection({ name }) {
  const target = path`connections/${name}`;
  /** @type {import("../live.js").Live<Record>} */
  const live = useLive(target, () => get(target));
  return loaded(
    live,
    (it) => html`
    <${Heading} title=${clientName(it, name)} parent=${["Connections", "connections"]}
      about=${html`${state(it)} ${printable(it.user)} in virtual host ${printable(it.vhost)} · ${name}`}>
      ${mayClose(it) && html`<${Button} look="risky" icon="x" onClick=${() => askToClose(it, target)}>Close<//>`}
    <//>
    <${Stats} all=${[
      ["From client", traffic(it, "recv")],
      ["To client", traffic(it, "send")],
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
