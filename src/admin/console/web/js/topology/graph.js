// A part of the topology that is small enough to draw and to read.

import { printable } from "../format.js";

const NODES_MAX = 70;
const EDGES_MAX = 120;

/**
 * @typedef {object} Node
 * @property {string} id
 * @property {"exchange" | "queue" | "more"} kind A `more` stands for an exchange's other bindings.
 * @property {string} name
 * @property {string} note
 * @property {boolean} isOnRoute
 * @property {import("../records.js").Exchange} [record] If a list has given it already.
 *
 * @typedef {object} Edge
 * @property {Node} from
 * @property {Node} to
 * @property {Set<string>} labels
 * @property {"binding" | "fallback" | "miss" | "lit"} look
 */

export class Graph {
  /** @type {Map<string, Node>} */
  nodes = new Map();
  /** @type {Map<string, Edge>} */
  edges = new Map();
  /** Something was left out because the graph is full. */
  isPartial = false;
  hasRoute = false;
  /** @type {Node | undefined} */
  focus;

  /**
   * Finds a node, or adds it unless the graph is full.
   * @param {Node["kind"]} kind
   * @param {string} name
   */
  node(kind, name) {
    const id = `${kind} ${name}`;
    if (!this.nodes.has(id)) {
      if (this.nodes.size < NODES_MAX)
        this.nodes.set(id, { id, kind, name, note: kind, isOnRoute: false });
      else this.isPartial = true;
    }
    return this.nodes.get(id);
  }

  /**
   * Bindings between the same ends share an edge. The route is added first, and keeps its labels.
   * @param {Node | undefined} from
   * @param {Node | undefined} to
   * @param {string} label
   * @param {Edge["look"]} look
   */
  join(from, to, label, look) {
    if (!from || !to) return;
    const id = JSON.stringify([from.id, to.id]);
    const edge = this.edges.get(id) ?? { from, to, labels: new Set(), look };
    if (edge.look === look && label) edge.labels.add(label);
    if (look === "lit") from.isOnRoute = to.isOnRoute = true;
    if (this.edges.size < EDGES_MAX) this.edges.set(id, edge);
    else this.isPartial = true;
  }

  /**
   * @param {import("../records.js").Binding} binding
   * @param {Edge["look"]} look
   */
  bind({ source, destination, destination_type, routing_key, arguments: table }, look = "binding") {
    const headers = Object.entries(table).filter(([name]) => name !== "x-match");
    const label = headers.map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(" ");
    const [from, to] = [this.node("exchange", source), this.node(destination_type, destination)];
    this.join(from, to, printable(label || routing_key), look);
  }
}
