// Laying a graph out and drawing it. Each node is a link, so the keyboard reaches it.

import { Graph as Layout, layout } from "@dagrejs/dagre";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { exchangeName, printable } from "../format.js";
import { html } from "../html.js";
import { Button } from "../parts/basics.js";
import { link, linkTo } from "../route.js";

/** @import { Edge, Graph, Node } from "./graph.js" */
/** @typedef {{ x: number, y: number }} Point */

const NODE = { width: 188, height: 46, padding: 16 };
const NAME_CHARACTERS = 36;
const NAME_CHARACTER_WIDTH = 7.6;
const LABEL_CHARACTERS = 30;
const LABEL_CHARACTER_WIDTH = 6.7;
const ZOOM_STEP = 1.25;
const LOOKS = ["binding", "fallback", "always", "likely", "possible", "miss", "lit"];
const LEGEND = {
  lit: "Route",
  miss: "Near miss",
  always: "Dead letters",
  likely: "Those with their queue's own keys",
  possible: "Others, depending on the message",
};

/** @type {(text: string, most: number) => string} Names mostly differ at their ends, so those stay. */
function cut(text, most) {
  const [all, front] = [[...text], Math.floor(most / 3)];
  if (all.length <= most) return text;
  return `${all.slice(0, front).join("")}…${all.slice(front + 1 - most).join("")}`;
}

/** @param {Node} node */
const titleOf = ({ kind, name, note }) =>
  kind === "more" ? note : kind === "queue" ? printable(name) : exchangeName(name);

/** @param {Node} node */
const widthOf = (node) =>
  Math.max(
    NODE.width,
    cut(titleOf(node), NAME_CHARACTERS).length * NAME_CHARACTER_WIDTH + 2 * NODE.padding,
  );

/** @param {Edge} edge */
function caption({ labels }) {
  const [first = ""] = labels;
  return cut(first, LABEL_CHARACTERS) + (labels.size > 1 ? ` +${labels.size - 1}` : "");
}

/** @param {Graph} graph */
function arrange(graph) {
  const placed = new Layout();
  placed.setGraph({
    rankdir: "LR",
    nodesep: 14,
    edgesep: 14,
    ranksep: 56,
    marginx: 24,
    marginy: 24,
  });
  for (const node of graph.nodes.values()) {
    placed.setNode(node.id, { width: widthOf(node), height: NODE.height });
  }
  for (const edge of graph.edges.values()) {
    const width = (caption(edge).length + 1) * LABEL_CHARACTER_WIDTH;
    placed.setEdge(edge.from.id, edge.to.id, { width, height: 16, labelpos: "c" });
  }
  layout(placed);
  return placed;
}

/**
 * Leaves and enters each point level.
 * @param {Point[]} points
 */
const curve = (points) =>
  points
    .map(({ x, y }, at) => {
      const last = points[at - 1];
      return last
        ? `C${(last.x + x) / 2},${last.y} ${(last.x + x) / 2},${y} ${x},${y}`
        : `M${x},${y}`;
    })
    .join(" ");

/** @param {{ edge: Edge, placed: ReturnType<typeof arrange> }} props */
function Line({ edge, placed }) {
  const { points, x, y } = placed.edge(edge.from.id, edge.to.id);
  // The line runs level through the whole column of labels, so that it crosses none of them.
  const half =
    Math.max(
      ...placed
        .edges()
        .map((it) => placed.edge(it))
        .map((it) => (it.x === x ? it.width : 0)),
    ) / 2;
  const reach = Math.sign(points.at(-1).x - points[0].x) * half;
  const between = points.slice(1, -1).flatMap((/** @type {Point} */ it) =>
    it.x === x
      ? [
          { x: x - reach, y: it.y },
          { x: x + reach, y: it.y },
        ]
      : it,
  );
  /** @type {(node: Node, towards: Point) => Point} */
  const side = (node, towards) => {
    const centre = placed.node(node.id);
    return { x: centre.x + (Math.sign(towards.x - centre.x) * centre.width) / 2, y: centre.y };
  };
  const route = [side(edge.from, between[0]), ...between, side(edge.to, between.at(-1))];
  return html`
    <g class="edge ${edge.look}">
      <title>${[...edge.labels].join("\n")}</title>
      <path d=${curve(route)} marker-end="url(#arrow-${edge.look})" />
      <text x=${x} y=${y}>${caption(edge)}</text>
    </g>`;
}

/** @param {{ node: Node, at: Point, vhost: string, isFocus: boolean }} props */
function Box({ node, at, vhost, isFocus }) {
  const { kind, name, note, isOnRoute, isMissing } = node;
  const [isMore, title, width] = [kind === "more", titleOf(node), widthOf(node)];
  const href = isMore
    ? linkTo("exchange", { vhost, name })
    : link("topology", { vhost, [kind]: name || "amq.default" });
  return html`
    <a class="node ${kind} ${isOnRoute ? "lit" : ""} ${isMissing ? "missing" : ""}" href=${isMissing ? undefined : href} aria-current=${isFocus}
      aria-label="${isMore ? "" : kind} ${title}${isOnRoute ? ", on the route" : ""}">
      <g transform="translate(${at.x - width / 2} ${at.y - NODE.height / 2})">
        <title>${title}</title>
        <rect width=${width} height=${NODE.height} rx=${kind === "exchange" ? NODE.height / 2 : 7} />
        <text x=${NODE.padding} y=${isMore ? 27 : 20}>${cut(title, NAME_CHARACTERS)}</text>
        ${!isMore && html`<text class="detail" x=${NODE.padding} y="35">${isMissing ? "missing" : cut(note, 32)}</text>`}
      </g>
    </a>`;
}

/** @param {{ graph: Graph, vhost: string }} props */
export function Diagram({ graph, vhost }) {
  const placed = useMemo(() => arrange(graph), [graph]);
  const [zoom, setZoom] = useState(1);
  const { width, height } = placed.graph();
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    const [view, centre] = [box.current, graph.focus && placed.node(graph.focus.id)];
    if (!view || !centre) return;
    view.scrollLeft = (centre.x / width) * view.scrollWidth - view.clientWidth / 2;
    view.scrollTop = (centre.y / height) * view.scrollHeight - view.clientHeight / 2;
  }, [placed]);
  /** @type {Set<string>} */
  const looks = new Set([...graph.edges.values()].map((it) => it.look));
  // It shrinks to fit, but only while it can still be read. Beyond that it scrolls.
  const style = { width: `calc(clamp(${width * 0.7}px, 100%, ${width}px) * ${zoom})` };
  return html`
    <div class="diagram ${graph.hasRoute ? "explained" : ""}">
      <div class="scrolls" ref=${box}>
        <svg viewBox="0 0 ${width} ${height}" style=${style} role="group" aria-label="Picture of the topology">
          ${LOOKS.map(
            (look) => html`
              <marker id="arrow-${look}" class=${look} viewBox="0 0 8 8" refX="8" refY="4"
                markerUnits="userSpaceOnUse" markerWidth="8" markerHeight="8" orient="auto">
                <path d="M0,0 L8,4 L0,8 Z" />
              </marker>`,
          )}
          ${[...graph.edges.values()].reverse().map((it) => html`<${Line} edge=${it} placed=${placed} />`)}
          ${[...graph.nodes.values()].map((it) => html`<${Box} node=${it} at=${placed.node(it.id)} vhost=${vhost} isFocus=${it === graph.focus} />`)}
        </svg>
      </div>
      <footer>
        <span class="key exchange">Exchange</span>
        <span class="key queue">Queue</span>
        ${Object.entries(LEGEND).map(([look, label]) => looks.has(look) && html`<span class="key line ${look}">${label}</span>`)}
        <span class="actions">
          <${Button} look="plain" icon="zoom-out" label="Zoom out" onClick=${() => setZoom(zoom / ZOOM_STEP)} />
          <${Button} look="plain" icon="zoom-in" label="Zoom in" onClick=${() => setZoom(zoom * ZOOM_STEP)} />
        </span>
      </footer>
    </div>`;
}
