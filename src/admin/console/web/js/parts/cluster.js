// The nodes of a cluster, and the queues that lack a leader or a copy.

import { get } from "../api.js";
import { bytes, count, duration, plural } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { badge, Card, entity, faint } from "./basics.js";
import { table } from "./listing.js";

/** @import { Content } from "../html.js" */
/** @import { Copies, Named, Node, NodeEntry, Page } from "../records.js" */

const TROUBLED = "cluster/troubled-queues?page=1&page_size=10";

/**
 * @param {NodeEntry} node
 * @returns {node is Node}
 */
export const hasAnswered = (node) => "cores" in node;

/** @type {(queue: Copies) => string[]} */
export const missingCopies = ({ members = [], online = [] }) =>
  members.filter((it) => !online.includes(it));

/** @param {Copies} queue */
export const copiesBadge = (queue) =>
  missingCopies(queue).length > 0 &&
  badge(`${queue.online?.length} of ${queue.members?.length} copies`, "warn");

/** @param {NodeEntry} node */
function state(node) {
  if (!node.running) return badge("down", "bad");
  if (!hasAnswered(node)) return badge("not answering", "warn");
  if (node.disk_free_alarm) return badge("disk nearly full", "bad");
  if (node.mem_alarm) return badge("index full", "bad");
  return node.being_drained ? badge("drained", "warn") : badge("running", "good");
}

/** @type {(node: Node, figure: "busy" | "connections") => number} */
const sum = (node, figure) => node.cores.reduce((total, core) => total + core[figure], 0);

/** @type {(label: string, show: (node: Node) => Content) => import("./listing.js").Column<NodeEntry>} */
const loadColumn = (label, show) => ({
  label,
  isNumber: true,
  cell: (it) => (hasAnswered(it) ? show(it) : faint("–")),
});

/** @param {{ nodes: NodeEntry[], more?: import("./listing.js").Column<NodeEntry>[] }} props */
export const Nodes = ({ nodes, more = [] }) => html`
  <${Card} title="Nodes">
    ${table(
      [
        { label: "Node", cell: (it) => it.name },
        { label: "State", cell: state },
        loadColumn(
          "Busy",
          (it) =>
            `${count((100 * sum(it, "busy")) / it.cores.length)}% of ${plural(it.cores.length, "core")}`,
        ),
        loadColumn("Memory", (it) => `${bytes(it.mem_used)} of ${bytes(it.mem_limit)}`),
        loadColumn("Free disk", (it) => bytes(it.disk_free)),
        loadColumn("Connections", (it) => count(sum(it, "connections"))),
        loadColumn("Up", (it) => duration(it.uptime)),
        ...more,
      ],
      nodes,
    )}
  <//>`;

/** Shows nothing while every queue has all its copies. */
export function TroubledQueues() {
  /** @type {import("../live.js").Live<Page<Named & Copies>>} */
  const { data } = useLive(TROUBLED, () => get(TROUBLED));
  if (!data?.total_count) return null;
  return html`
    <${Card} title="Queues that lack a copy" aside=${plural(data.total_count, "queue")}>
      ${table(
        [
          { label: "Queue", cell: (it) => entity("queue", it.vhost, it.name) },
          { label: "Leader", cell: (it) => it.leader ?? badge("none", "bad") },
          { label: "Copies", cell: copiesBadge },
          { label: "Down or behind", cell: (it) => missingCopies(it).join(", ") },
        ],
        data.items,
      )}
    <//>`;
}
