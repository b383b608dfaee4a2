// The broker at a glance: rates, backlog, memory, disk and cores.

import { get, hasTag, path } from "../api.js";
import { bytes, count, duration, perSecond, plural, printable, rateOf } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import {
  Card,
  Empty,
  entity,
  faint,
  figure,
  Heading,
  loaded,
  Notice,
  nameLink,
  Stats,
} from "../parts/basics.js";
import { Trends } from "../parts/chart.js";
import { hasAnswered, Nodes, TroubledQueues } from "../parts/cluster.js";
import { table } from "../parts/listing.js";
import { liveOverview } from "../parts/shell.js";
import { oldest } from "../parts/time-in-queue.js";
import { link } from "../route.js";
import { useStore } from "../store.js";

/** @import { Node, NodeEntry, Page, Queue, Vhost } from "../records.js" */
/** @import { Live } from "../live.js" */

const LONGEST = "queues?page=1&page_size=6&sort=messages&sort_reverse=true";

/** @param {{ label: string, share: number, value: string, note: string }} props */
const Gauge = ({ label, share, value, note }) => html`
  <div class="gauge" role="group" aria-label=${label}>
    <span>${label} ${faint(`· ${note}`)}</span><b>${value}</b>
    <progress class=${share > 0.9 && "high"} aria-label=${label} value=${share || 0} />
  </div>`;

/** @param {Node} node */
const resources = (node) => html`
  <div class="gauges padded">
    <${Gauge} label="Memory" share=${node.mem_used / node.mem_limit}
      value=${bytes(node.mem_used)} note="limit ${bytes(node.mem_limit)}" />
    <${Gauge} label="Disk" share=${Math.min(1, node.disk_free_limit / node.disk_free)}
      value="${bytes(node.disk_free)} free" note="floor ${bytes(node.disk_free_limit)}" />
    ${node.cores.map(
      (core, at) => html`
        <${Gauge} label="Core ${at}" share=${core.busy} value="${count(core.busy * 100)}% busy"
          note=${plural(core.connections, "connection")} />`,
    )}
  </div>`;

/** @param {Page<Queue>} page */
function longest({ items }) {
  const waiting = items.filter((it) => it.messages);
  if (!waiting.length)
    return html`<${Empty} icon="check" title="No backlog">No queue holds a message.<//>`;
  return table(
    [
      { label: "Queue", cell: (it) => entity("queue", it.vhost, it.name) },
      { label: "Messages", isNumber: true, cell: (it) => count(it.messages) },
      { label: "Oldest", isNumber: true, cell: oldest },
      { label: "Consumers", isNumber: true, cell: (it) => figure(it.consumers) },
    ],
    waiting,
  );
}

function FullQuotas() {
  /** @type {Live<Vhost[]>} */
  const { data = [] } = useLive("quotas", () => get("vhosts?columns=name,blocked"));
  return data
    .filter((it) => it.blocked)
    .map(
      ({ name }) => html`
      <${Notice}>The virtual host ${nameLink(link(path`vhosts/${name}`), name)} has reached its quota, so its publishers are blocked.<//>`,
    );
}

export function Overview() {
  const live = useStore(liveOverview);
  /** @type {Live<NodeEntry[]>} */
  const nodes = useLive("nodes", async () => (hasTag("monitoring") ? get("nodes") : undefined));
  const answering = nodes.data?.filter(hasAnswered);
  const node = { ...nodes, data: answering?.find((it) => it.name === live.data?.node) };
  const isCluster = (nodes.data?.length ?? 0) > 1;
  /** @type {Live<Page<Queue>>} */
  const queues = useLive(LONGEST, () => get(LONGEST));
  const about = [
    live.data && `${printable(live.data.cluster_name)} · version ${live.data.product_version}`,
    node.data && `up ${duration(node.data.uptime)}`,
  ];
  const all = html`<a href=${link("queues", { sort: "messages", reverse: true })}>All queues</a>`;
  return html`
    <${Heading} title="Overview" about=${about.filter(Boolean).join(" · ")} />
    <${FullQuotas} />
    ${loaded(
      live,
      ({ message_stats: stats, queue_totals: totals }) => html`
      <${Stats} all=${[
        ["Published", perSecond(rateOf(stats, "publish"))],
        ["Delivered", perSecond(rateOf(stats, "deliver_get"))],
        [
          "Unroutable",
          perSecond(rateOf(stats, "drop_unroutable") + rateOf(stats, "return_unroutable")),
        ],
        ["Ready", count(totals.messages_ready)],
        ["Unacked", count(totals.messages_unacknowledged)],
      ]} />
      <${Trends} source="overview" />`,
    )}
    <${TroubledQueues} />
    ${isCluster && html`<${Nodes} nodes=${nodes.data} />`}
    <div class="columns">
      ${hasTag("monitoring") && html`<${Card} title="Resources" aside=${isCluster && live.data?.node}>${loaded(node, resources)}<//>`}
      <${Card} title="Longest queues" aside=${all}>${loaded(queues, longest)}<//>
    </div>`;
}
