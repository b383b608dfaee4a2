// Choosing what to draw. It reads a bounded number of pages, however large the topology is.
// Feeders and the paths of dead letters are the broker's, which works them out with its routing code.

import { exactly, exchangePath, find, firstPage, path, queuePath, withQuery } from "../api.js";
import { count, plural, printable } from "../format.js";
import { Graph } from "./graph.js";

/** @import { Binding, Exchange, Explanation, Link, Page, Queue } from "../records.js" */
/** @import { Node } from "./graph.js" */

const START_NODES = 16;
const DEPTH = 3;
const LINKS_OF_FOCUS = 20;
const LINKS_OF_OTHERS = 6;
const QUEUE_COLUMNS = "name,messages,consumers,arguments,effective_policy_definition";

/** @type {(graph: Graph, explanation: Explanation) => void} */
function addRoute(graph, { hops }) {
  graph.hasRoute = true;
  for (const hop of hops) {
    const node = graph.node("exchange", hop.exchange);
    if (node) node.isOnRoute = true;
    if (hop.via === "alternate")
      graph.join(graph.node("exchange", hop.from ?? ""), node, "alternate", "lit");
    if (hop.missing_alternate)
      graph.join(node, graph.node("exchange", hop.missing_alternate), "alternate", "miss");
  }
  for (const hop of hops) {
    graph.isPartial ||= hop.matched_count > LINKS_OF_FOCUS;
    for (const it of hop.matched.slice(0, LINKS_OF_FOCUS)) graph.bind(it, "lit");
    for (const it of hop.near_misses.slice(0, LINKS_OF_OTHERS)) graph.bind(it, "miss");
  }
}

/**
 * Each of these `read` functions asks the broker, and gives the step that adds its answer.
 * @typedef {Promise<(graph: Graph) => void>} Reading
 */

/** @type {(source: string) => Reading} */
async function readFeeders(source) {
  /** @type {Page<Link>[]} */
  const [routes, deaths] = await Promise.all(
    ["exchange", "queue"].map((source_type) =>
      firstPage(`${source}/feeders`, LINKS_OF_FOCUS, { source_type }),
    ),
  );
  return (graph) => {
    for (const it of routes.items) graph.link(it, it.via === "binding" ? "binding" : "fallback");
    for (const it of deaths.items) graph.link(it, it.reach);
    const [ways, queues] = [routes, deaths].map((it) => it.filtered_count - it.items.length);
    if (ways) graph.omissions.push(`Not drawn: ${plural(ways, "more way")} here from exchanges.`);
    if (queues)
      graph.omissions.push(
        `Not drawn: ${plural(queues, "more queue")} whose dead letters can come here.`,
      );
  };
}

/** @type {(vhost: string, name: string, size: number) => Reading} */
async function readDeadLetterPath(vhost, name, size) {
  /** @type {Page<Link> | null} */
  const page = await find(
    withQuery(`${queuePath({ vhost, name })}/dead-letter-path`, { page: 1, page_size: size }),
  );
  return (graph) => {
    if (!page) return;
    for (const it of page.items) graph.link(it, it.reach);
    const more = page.total_count - page.items.length;
    if (more)
      graph.omissions.push(
        `Not drawn: ${plural(more, "more way")} for the dead letters of ${printable(name)}.`,
      );
  };
}

/** @type {(vhost: string, node: Node, size: number) => Reading} With a size of 0, only its type. */
async function readExchange(vhost, node, size) {
  const target = exchangePath({ vhost, name: node.name });
  /** @type {[Exchange | null, Page<Binding> | null]} */
  const [exchange, page] = await Promise.all([
    node.record ?? find(target),
    // The default exchange is bound to every queue, which would tell nothing.
    node.name && size
      ? find(withQuery(`${target}/bindings/source`, { page: 1, page_size: size }))
      : null,
  ]);
  [node.note, node.isMissing] = [exchange?.type ?? "", !exchange];
  return (graph) => {
    if (!exchange || !page) return;
    for (const it of page.items) graph.bind(it);
    if (exchange.alternate_exchange)
      graph.join(
        node,
        graph.node("exchange", exchange.alternate_exchange),
        "alternate",
        "fallback",
      );
    const more = page.total_count > size ? graph.node("more", node.name) : undefined;
    if (more) more.note = `All ${count(page.total_count)} bindings…`;
    graph.join(node, more, "", "fallback");
  };
}

/**
 * Notes the backlog of the queues, and gives the nodes of those that have a dead-letter exchange.
 * @type {(vhost: string, nodes: Node[]) => Promise<Node[]>}
 */
async function describeQueues(vhost, nodes) {
  if (!nodes.length) return [];
  const query = { ...exactly(nodes.map((it) => it.name)), columns: QUEUE_COLUMNS };
  /** @type {Page<Queue>} */
  const { items } = await firstPage(path`queues/${vhost}`, nodes.length, query);
  return nodes.filter((node) => {
    const queue = items.find((it) => it.name === node.name);
    if (!queue) return false;
    node.note =
      queue.messages === undefined
        ? "no figures"
        : `${plural(queue.messages, "message")} · ${plural(queue.consumers, "consumer")}`;
    const policy = queue.effective_policy_definition ?? {};
    return "x-dead-letter-exchange" in queue.arguments || "dead-letter-exchange" in policy;
  });
}

/** @type {(graph: Graph, vhost: string, search?: string) => Promise<void>} */
async function addStartNodes(graph, vhost, search) {
  const busiest = { sort: "message_stats.publish_in_details.rate", sort_reverse: true };
  /** @type {[Page<Exchange>, Page<Queue>]} */
  const [exchanges, queues] = await Promise.all([
    firstPage(path`exchanges/${vhost}`, START_NODES, { ...busiest, name: search }),
    firstPage(path`queues/${vhost}`, START_NODES, { name: search, columns: "name" }),
  ]);
  for (const record of exchanges.items.toReversed()) {
    const node = record.name ? graph.node("exchange", record.name) : undefined;
    if (node) node.record = record;
  }
  const hasMoreQueues = queues.filtered_count > START_NODES;
  if (search || !hasMoreQueues || exchanges.items.every((it) => isBuiltIn(it.name))) {
    for (const { name } of queues.items) graph.node("queue", name);
  }
  graph.isPartial ||= hasMoreQueues || exchanges.filtered_count > START_NODES;
}

/** @param {string} name */
const isBuiltIn = (name) => !name || name.startsWith("amq.");

/**
 * Follows messages onwards from the nodes that the graph has. An exchange that is only on the way of
 * dead letters or of feeders is not followed, as its other bindings would pass for that way.
 * @type {(graph: Graph, vhost: string, addFeeders?: Awaited<Reading>) => Promise<void>}
 */
async function grow(graph, vhost, addFeeders) {
  const [described, followed] = [new Set(), new Set()];
  /** @type {(kind: Node["kind"], done: Set<Node>) => Node[]} */
  const take = (kind, done) =>
    [...graph.nodes.values()].filter((it) => it.kind === kind && !done.has(it) && done.add(it));
  /** @param {Reading[]} readings They are added in order, so a topology always gives one diagram. */
  async function add(readings) {
    for (const step of await Promise.all(readings)) step(graph);
  }
  /** @param {Node} node */
  const sizeOf = (node) => (node === graph.focus ? LINKS_OF_FOCUS : LINKS_OF_OTHERS);
  for (let depth = 0; depth < DEPTH; depth += 1) {
    const exchanges = take("exchange", followed).filter((it) => described.add(it));
    await add(exchanges.map((it) => readExchange(vhost, it, sizeOf(it))));
    const dying = await describeQueues(vhost, take("queue", described));
    const before = new Set(graph.nodes.values());
    if (!graph.hasRoute)
      await add(dying.map((it) => readDeadLetterPath(vhost, it.name, sizeOf(it))));
    for (const node of graph.nodes.values()) if (!before.has(node)) followed.add(node);
  }
  const last = [...graph.nodes.values()].filter((it) => !described.has(it));
  addFeeders?.(graph);
  const [dying] = await Promise.all([
    describeQueues(vhost, take("queue", described)),
    add(take("exchange", described).map((it) => readExchange(vhost, it, 0))),
  ]);
  /** @param {Node} node */
  const leadsOn = (node) =>
    node.kind === "exchange" ? !followed.has(node) : !graph.hasRoute && dying.includes(node);
  graph.isPartial ||= last.some(leadsOn);
}

/**
 * @param {string} vhost
 * @param {{ exchange?: string, queue?: string, search?: string }} focus
 * @param {Explanation | null} explanation
 */
export async function loadGraph(vhost, { exchange, queue, search }, explanation) {
  const graph = new Graph();
  if (!search && explanation) addRoute(graph, explanation);
  else if (!search && (queue || exchange)) {
    const name = queue ?? (exchange === "amq.default" ? "" : (exchange ?? ""));
    graph.focus = graph.node(queue ? "queue" : "exchange", name);
    await grow(
      graph,
      vhost,
      await readFeeders((queue ? queuePath : exchangePath)({ vhost, name })),
    );
    return graph;
  } else await addStartNodes(graph, vhost, search);
  await grow(graph, vhost);

  // Every vhost has the built-in exchanges, so those that nothing is bound to are left out.
  const joined = new Set([...graph.edges.values()].flatMap((it) => [it.from, it.to]));
  for (const node of graph.nodes.values()) {
    const isIdle = node.kind === "exchange" && isBuiltIn(node.name) && !joined.has(node);
    if (isIdle && !explanation && !search) graph.nodes.delete(node.id);
  }
  return graph;
}
