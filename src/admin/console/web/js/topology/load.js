// Choosing what to draw. It reads a bounded number of pages, however large the topology is.

import { exchangePath, find, get, path, queuePath, withQuery } from "../api.js";
import { count, plural } from "../format.js";
import { Graph } from "./graph.js";

/** @import { Binding, Exchange, Explanation, Page, Queue } from "../records.js" */
/** @import { Node } from "./graph.js" */

const START_NODES = 16;
const DEPTH = 3;
const BINDINGS_OF_FOCUS = 20;
const BINDINGS_OF_OTHERS = 6;
const QUEUE_COLUMNS = "name,messages,consumers,arguments,effective_policy_definition";

/** @type {(target: string, size: number, query?: object) => Promise<Page<any>>} */
const firstPage = (target, size, query) =>
  get(withQuery(target, { page: 1, page_size: size, ...query }));

/** @type {(graph: Graph, explanation: Explanation) => void} */
function addRoute(graph, { hops }) {
  graph.hasRoute = true;
  for (const hop of hops) {
    const node = graph.node("exchange", hop.exchange);
    if (node) node.isOnRoute = true;
    if (hop.via === "alternate")
      graph.join(graph.node("exchange", hop.from ?? ""), node, "alternate", "lit");
  }
  for (const hop of hops) {
    graph.isPartial ||= hop.matched_count > BINDINGS_OF_FOCUS;
    for (const it of hop.matched.slice(0, BINDINGS_OF_FOCUS)) graph.bind(it, "lit");
    for (const it of hop.near_misses.slice(0, BINDINGS_OF_OTHERS)) graph.bind(it, "miss");
  }
}

/** @type {(graph: Graph, target: string) => Promise<void>} */
async function addSources(graph, target) {
  /** @type {Page<Binding>} */
  const page = await firstPage(target, BINDINGS_OF_FOCUS);
  for (const it of page.items) graph.bind(it);
  graph.isPartial ||= page.total_count > page.items.length;
}

/**
 * Asks for an exchange and its first bindings, and gives the step that adds them.
 * @param {string} vhost
 * @param {Node} node
 * @param {number} size
 * @returns {Promise<(graph: Graph) => void>}
 */
async function readExchange(vhost, node, size) {
  const target = exchangePath({ vhost, name: node.name });
  /** @type {[Exchange | null, Page<Binding> | null]} */
  const [exchange, page] = await Promise.all([
    node.record ?? find(target),
    // The default exchange is bound to every queue, which would tell nothing.
    node.name ? find(withQuery(`${target}/bindings/source`, { page: 1, page_size: size })) : null,
  ]);
  node.note = exchange?.type ?? "missing";
  if (!exchange || !page) return () => {};
  return (graph) => {
    for (const it of page.items) graph.bind(it);
    const alternate = exchange.arguments["alternate-exchange"];
    if (typeof alternate === "string")
      graph.join(node, graph.node("exchange", alternate), "alternate", "fallback");
    const more = page.total_count > size ? graph.node("more", node.name) : undefined;
    if (more) more.note = `All ${count(page.total_count)} bindings…`;
    graph.join(node, more, "", "fallback");
  };
}

/**
 * Adds the backlog of the queues, and where their dead letters go.
 * @param {Graph} graph
 * @param {string} vhost
 * @param {Node[]} nodes
 */
async function addQueues(graph, vhost, nodes) {
  if (!nodes.length) return;
  const names = nodes.map((it) => it.name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const query = { name: `(?-i)^(${names.join("|")})$`, use_regex: true, columns: QUEUE_COLUMNS };
  /** @type {Page<Queue>} */
  const page = await firstPage(path`queues/${vhost}`, nodes.length, query);
  for (const queue of page.items) {
    const node = graph.node("queue", queue.name);
    if (node)
      node.note = `${plural(queue.messages, "message")} · ${plural(queue.consumers, "consumer")}`;
    /** @param {string} key */
    const setting = (key) =>
      queue.arguments[`x-${key}`] ?? queue.effective_policy_definition?.[key];
    const [exchange, key] = [setting("dead-letter-exchange"), setting("dead-letter-routing-key")];
    if (typeof exchange !== "string" || graph.hasRoute) continue;
    // Through the default exchange, the key is the name of a queue.
    const next =
      !exchange && typeof key === "string"
        ? graph.node("queue", key)
        : graph.node("exchange", exchange);
    graph.join(node, next, "dead letters", "fallback");
  }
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
 * @param {string} vhost
 * @param {{ exchange?: string, queue?: string, search?: string }} focus
 * @param {Explanation | null} explanation
 */
export async function loadGraph(vhost, { exchange, queue, search }, explanation) {
  const graph = new Graph();
  const amqpName = exchange === "amq.default" ? "" : (exchange ?? "");
  const isFocused = !search && !!(explanation || exchange || queue);
  if (!isFocused) await addStartNodes(graph, vhost, search);
  else if (explanation) addRoute(graph, explanation);
  else if (queue) await addSources(graph, `${queuePath({ vhost, name: queue })}/bindings`);
  else if (exchange) {
    graph.node("exchange", amqpName);
    await addSources(graph, `${exchangePath({ vhost, name: exchange })}/bindings/destination`);
  }

  if (isFocused && !explanation)
    graph.focus = graph.node(queue ? "queue" : "exchange", queue ?? amqpName);

  const seen = new Set();
  /** @param {Node["kind"]} kind */
  const unseen = (kind) =>
    [...graph.nodes.values()].filter((it) => it.kind === kind && !seen.has(it) && seen.add(it));
  for (let depth = 0; depth < DEPTH; depth += 1) {
    const reads = unseen("exchange").map((it) =>
      readExchange(vhost, it, it === graph.focus ? BINDINGS_OF_FOCUS : BINDINGS_OF_OTHERS),
    );
    // They are added in a fixed order, so the same topology always gives the same diagram.
    for (const add of await Promise.all(reads)) add(graph);
    await addQueues(graph, vhost, unseen("queue"));
  }

  // Every vhost has the built-in exchanges, so those that nothing is bound to are left out.
  const joined = new Set([...graph.edges.values()].flatMap((it) => [it.from, it.to]));
  for (const node of graph.nodes.values()) {
    const isIdle = node.kind === "exchange" && isBuiltIn(node.name) && !joined.has(node);
    if (isIdle && !isFocused && !search) graph.nodes.delete(node.id);
  }
  return graph;
}
