// The nodes, what each leads, and draining, removing and rebalancing them.

import { call, firstPage, get, hasTag, path, withQuery } from "../api.js";
import { count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, badge, figure, Heading, loaded, Notice, Stats } from "../parts/basics.js";
import { Nodes, TroubledQueues } from "../parts/cluster.js";
import { someNames } from "../parts/dependents.js";
import { ask } from "../parts/dialog.js";

/** @import { NodeEntry } from "../records.js" */

/**
 * @typedef {{ name: string, state: string, queues_led: number, one_copy_queues: number }} Member
 * @typedef {object} State
 * @property {string} name
 * @property {string} node The one that answers.
 * @property {number} copies
 * @property {Member[]} nodes
 * @property {{ moving_copies: number, moving_leader: number }} groups
 * @property {{ total: number, without_leader: number, lacking_copy: number }} queues
 */

const NAMES_SHOWN = 10;

/** @type {(method: string, target: string, done: string) => () => Promise<string>} */
const order = (method, target, done) => () => call(method, target).then(() => done);

/** @param {Member} node */
const askToDrain = ({ name, queues_led }) =>
  ask({
    title: "Drain this node?",
    subject: { name },
    body: html`<p>Other nodes take the lead of its ${plural(queues_led, "queue")}. Its clients stay, and so do the queues that only it has.</p>`,
    verb: "Drain node",
    act: order("POST", path`cluster/nodes/${name}/drain`, "The node is handing over its queues."),
  });

/** @param {Member} node */
const askToRevive = ({ name }) =>
  ask({
    title: "End the drain of this node?",
    subject: { name },
    body: html`<p>It may then lead queues again.</p>`,
    verb: "End the drain",
    act: order("DELETE", path`cluster/nodes/${name}/drain`, "The node may lead queues again."),
  });

/** @param {Member} node */
const askToRemove = ({ name }) =>
  ask({
    title: "Remove this node from the cluster?",
    subject: { name },
    preview: {
      load: () => firstPage(path`cluster/nodes/${name}/queues`, NAMES_SHOWN),
      show({ total_count: count, items }) {
        const names = items.map((it) => `${it.name} in ${it.vhost}`);
        return html`
          <p>Its clients are disconnected, and its copies are made again on other nodes if there are enough.</p>
          ${count > 0 && html`<${Notice} tone="warn"><b>It has the only copy of ${plural(count, "queue")}, which will be deleted with all messages:</b> ${someNames({ count, names })}.<//>`}`;
      },
    },
    body: html`<p>This cannot be undone.</p>`,
    verb: "Remove node",
    destroys: true,
    async act(_, { total_count }) {
      await call(
        "DELETE",
        withQuery(path`cluster/nodes/${name}`, { "delete-queues": total_count > 0 }),
      );
      return "The node is leaving.";
    },
  });

const askToRebalance = () =>
  ask({
    title: "Rebalance the cluster?",
    body: html`<p>This ends every drain, and evens out copies and leaders. Clients see short pauses.</p>`,
    verb: "Rebalance",
    act: order("POST", "rebalance/queues", "The cluster is rebalancing."),
  });

/** @param {Member} node */
function actions(node) {
  if (node.state === "leaving") return badge("leaving", "warn");
  if (!hasTag("administrator")) return null;
  return html`
    ${node.state === "running" && html`<${Button} look="plain" onClick=${() => askToDrain(node)}>Drain<//>`}
    ${node.state === "drained" && html`<${Button} look="plain" onClick=${() => askToRevive(node)}>End drain<//>`}
    <${Button} look="plain" icon="trash" label="Remove" onClick=${() => askToRemove(node)} />`;
}

/** @type {(nodes: NodeEntry[], state: State) => import("../html.js").Content} */
function members(nodes, { groups, queues, copies, nodes: all }) {
  /** @type {(label: string, show: (it: Member) => import("../html.js").Content) => object} */
  const column = (label, show) => ({
    label,
    isNumber: true,
    cell: (/** @type {NodeEntry} */ { name }) => all.filter((it) => it.name === name).map(show),
  });
  const more = [
    column("Queues led", (it) => figure(it.queues_led)),
    column("Sole copies", (it) => figure(it.one_copy_queues)),
    column("", actions),
  ];
  return html`
    <${Stats} all=${[
      ["Running", `${nodes.filter((it) => it.running).length} of ${nodes.length}`],
      ["Queues", count(queues.total), `up to ${copies} copies of each`],
      ["Without a leader", count(queues.without_leader)],
      ["Lacking a copy", count(queues.lacking_copy)],
    ]} />
    ${groups.moving_copies + groups.moving_leader > 0 && html`<${Notice} tone="warn">Copies or leaders are moving between nodes.<//>`}
    <${Nodes} nodes=${nodes} more=${more} />
    <${TroubledQueues} />`;
}

export function Cluster() {
  const ifClustered = () =>
    get("cluster").catch((error) => (error.status === 400 ? null : Promise.reject(error)));
  /** @type {import("../live.js").Live<[NodeEntry[], State | null]>} */
  const live = useLive("cluster", () => Promise.all([get("nodes"), ifClustered()]));
  const state = live.data?.[1];
  const about = state
    ? `${printable(state.name)}, as ${state.node} sees it`
    : live.data && "This broker runs by itself, and is no node of a cluster.";
  return html`
    <${Heading} title="Cluster" about=${about}>
      ${state && hasTag("administrator") && html`<${Button} onClick=${askToRebalance}>Rebalance…<//>`}
    <//>
    ${loaded(live, ([nodes, state]) => (state ? members(nodes, state) : html`<${Nodes} nodes=${nodes} />`))}`;
}
