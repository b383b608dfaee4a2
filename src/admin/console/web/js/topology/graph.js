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
 * @property {boolean} [isMissing] Something names it, but it does not exist.
 * @property {import("../records.js").Exchange} [record] If a list has given it already.
 *
 * @typedef {object} Edge
 * @property {Node} from
 * @property {Node} to
 * @property {Set<string>} labels
 * @property {"binding" | "fallback" | import("../records.js").Link["reach"] | "miss" | "lit"} look The ways
 *   of dead letters look as their reach is.
 */

export class Graph {
  /** @type {Map<string, Node>} */
  nodes = new Map();
  /** @type {Map<string, Edge>} */
  edges = new Map();
  /** Something was left out because the graph is full. */
  isPartial = false;
  /** @type {string[]} What else was left out, in sentences. */
  omissions = [];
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
    if (edge.look === "binding" && (look === "always" || look === "likely")) edge.look = look;
    if (edge.look === look && label) edge.labels.add(label);
    if (look === "lit") from.isOnRoute = to.isOnRoute = true;
    if (this.edges.has(id) || this.edges.size < EDGES_MAX) this.edges.set(id, edge);
    else this.isPartial = true;
  }

  /**
   * @param {import("../records.js").Binding} binding
   * @param {Edge["look"]} look
   */
  bind(binding, look = "binding") {
    const from = this.node("exchange", binding.source);
    const to = this.node(binding.destination_type, binding.destination);
    this.join(from, to, labelOf(binding), look);
  }

  /**
   * @param {import("../records.js").Link} link
   * @param {Edge["look"]} look
   */
  link(link, look) {
    // Through the default exchange a key is a queue's name. With that exchange between them, the
    // ways of all such queues would seem to meet.
    const isByName = typeof link.routing_key === "string";
    if (isByName && link.via === "dead_letter" && !link.destination) {
      const ends = [link.source, link.routing_key ?? ""].map((it) => this.node("queue", it));
      return this.join(ends[0], ends[1], "dead letters", look);
    }
    const to = this.node(link.destination_type, link.destination);
    if (to) to.isMissing = !link.destination_exists;
    if (isByName && !link.source) return;
    const from = this.node(link.source_type, link.source);
    const key = printable(link.routing_key ?? "");
    const labels = {
      binding: link.bindings.length ? link.bindings.map(labelOf) : [key],
      alternate: ["alternate"],
      dead_letter: [key ? `dead letters: ${key}` : "dead letters"],
    };
    for (const label of labels[link.via]) this.join(from, to, label, look);
  }
}

/** @param {import("../records.js").Binding} binding */
function labelOf({ routing_key, arguments: { "x-match": mode = "all", ...headers } }) {
  const wanted = Object.entries(headers).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const condition = wanted.length || mode !== "all" ? `${mode}: ${wanted.join(" ")}` : "";
  return printable([routing_key, condition].filter(Boolean).join(" "));
}
