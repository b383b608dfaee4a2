// Charts: figures over time, and a histogram.

import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { get } from "../api.js";
import { clock, compact, count, perSecond, rateOf } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Store, useStore } from "../store.js";
import { theme } from "../theme.js";
import { Card, loaded } from "./basics.js";

const HEIGHT = 200;
const SHORTEST_S = 60;
/** How far back the charts can look, each in the finest steps that the broker keeps for it. */
const SPANS = [
  { label: "Last 10 minutes", seconds: 600, step: 5 },
  { label: "Last hour", seconds: 3600, step: 60 },
  { label: "Last day", seconds: 86_400, step: 600 },
];
const RATES = { Published: "publish", Delivered: "deliver_get", Acknowledged: "ack" };
const EXCHANGE_RATES = { Published: "publish_in", Routed: "publish_out" };
const DEPTHS = /** @type {const} */ ({
  Ready: "messages_ready",
  Unacked: "messages_unacknowledged",
});
const chosenSpan = new Store(0);

/** @typedef {(name: string, opacity?: number) => string} Palette */
/** @typedef {{ time: number, value: number | null }} Point A null is a gap. */
/** @import { Backlog, Rate, Stats } from "../records.js" */

/**
 * @param {{ label: string, data: uPlot.AlignedData,
 *   options: (colour: Palette) => Omit<uPlot.Options, "width" | "height"> }} props
 */
function Plot({ label, data, options }) {
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {uPlot | null} */ (null));
  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (box.current);
    /** @type {Palette} A canvas knows no CSS variables, so the element resolves them. */
    const colour = (name, opacity = 1) => {
      element.style.color = `rgb(from var(--${name}) r g b / ${opacity})`;
      return getComputedStyle(element).color;
    };
    const size = () => ({ width: element.clientWidth, height: HEIGHT });
    const cursor = { y: false, drag: { x: false, y: false } };
    const made = new uPlot({ ...size(), cursor, ...options(colour) }, data, element);
    const observer = new ResizeObserver(() => made.setSize(size()));
    observer.observe(element);
    plot.current = made;
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [useStore(theme)]);
  useLayoutEffect(() => plot.current?.setData(data), [data]);
  return html`<div class="plot" role="img" aria-label=${label} ref=${box} />`;
}

/** @type {(colour: Palette, x: uPlot.Axis) => uPlot.Axis[]} */
function axes(colour, x) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const shared = { stroke: colour("muted"), font, ticks: { show: false } };
  const grid = { stroke: colour("line"), width: 1 };
  return [
    { ...shared, grid: { show: false }, size: 30, ...x },
    { ...shared, grid, size: 48, values: (_, ticks) => ticks.map((it) => compact(it)) },
  ];
}

/** @type {uPlot.Scale} */
const FROM_ZERO = { range: (_, __, max) => [0, Math.max(5, max * 1.1)] };

/** @type {(details: Rate | undefined, step: number) => Point[]} The oldest first. */
const pointsOf = (details, step) =>
  (details?.samples ?? []).toReversed().flatMap(({ timestamp, sample }, at, all) => {
    const [time, last] = [timestamp / 1000, (all[at - 1]?.timestamp ?? timestamp) / 1000];
    const gap = time - last > step ? [{ time: last + 1, value: null }] : [];
    return [...gap, { time, value: sample }];
  });

/** @type {(counts: Point[]) => Point[]} A count falls when a queue is deleted. */
const growthOf = (counts) =>
  counts.slice(1).map(({ time, value }, at) => {
    const last = counts[at];
    if (value === null || last.value === null) return { time, value: null };
    return { time, value: Math.max(0, value - last.value) / (time - last.time) };
  });

/**
 * Each line ends with the present figure, which is newer than the history.
 * @type {(points: Point[], value?: number) => Point[]}
 */
const endedWith = (points, value) => [
  ...points,
  {
    time: points.length ? points[points.length - 1].time + 1 : Date.now() / 1000,
    value: value ?? null,
  },
];

/** @param {string} source @param {string[]} counters @param {(typeof SPANS)[number]} span */
async function loadLines(source, counters, { seconds, step }) {
  const depths = Object.values(DEPTHS).flatMap((name) => [name, `${name}_details`]);
  const rates = counters.map((name) => `message_stats.${name}_details`);
  const query = new URLSearchParams({ columns: [...rates, ...depths, "queue_totals"].join() });
  for (const kind of ["lengths", "msg_rates"]) {
    query.set(`${kind}_age`, String(seconds));
    query.set(`${kind}_incr`, String(step));
  }
  /** @type {Backlog & { message_stats?: Stats, queue_totals?: Backlog }} */
  const record = await get(`${source}?${query}`);
  const [stats, backlog] = [record.message_stats, record.queue_totals ?? record];
  return {
    rates: counters.map((name) =>
      endedWith(growthOf(pointsOf(stats?.[`${name}_details`], step)), rateOf(stats, name)),
    ),
    depths: Object.values(DEPTHS).map((name) =>
      endedWith(pointsOf(backlog[`${name}_details`], step), backlog[name]),
    ),
  };
}

/**
 * @param {{ title: string, names: string[], lines: Point[][], format: typeof count,
 *   aside?: import("../html.js").Content }} props
 */
function Trend({ title, names, lines, format, aside }) {
  /** @param {Palette} colour */
  const options = (colour) => ({
    scales: {
      x: /** @type {uPlot.Scale} */ ({
        range: ({ data: [times] }) => {
          const last = times[times.length - 1];
          return [Math.min(times[0], last - SHORTEST_S), last];
        },
      }),
      y: FROM_ZERO,
    },
    axes: axes(colour, { space: 90, values: (_, all) => all.map((it) => clock(it * 1000)) }),
    series: [
      {},
      ...names.map((label, at) => ({
        label,
        stroke: colour(`series-${at}`),
        fill: at === 0 ? colour("series-0", 0.08) : undefined,
        // Acks mostly keep pace with deliveries, whose line they would hide.
        dash: at === 2 ? [5, 5] : [],
        width: 2,
        points: { show: (/** @type {uPlot} */ { data }) => data[0].length === 1 },
        /** @type {uPlot.Series.Value} The latest, unless the pointer is on another. */
        value: ({ data }, _, line, pointed) => {
          const value = data[line][pointed ?? data[line].length - 1];
          return typeof value === "number" ? format(value) : "–";
        },
      })),
    ],
  });
  const data = [lines[0].map((it) => it.time), ...lines.map((line) => line.map((it) => it.value))];
  const gap = lines[0].slice(0, -1).findLastIndex((it) => it.value === null);
  const gaps =
    gap >= 0 &&
    `A gap is a time without figures. The latest was at ${clock(lines[0][gap].time * 1000)}.`;
  return html`
    <${Card} title=${title} aside=${aside}>
      <${Plot} label=${title} data=${data} options=${options} />
      ${gaps && html`<p class="padded faint">${gaps}</p>`}
    <//>`;
}

/** @param {{ source: string }} props The path of the overview, a virtual host, a queue or an exchange. */
export function Trends({ source }) {
  const isExchange = source.startsWith("exchanges/");
  const [counters, chosen] = [isExchange ? EXCHANGE_RATES : RATES, useStore(chosenSpan)];
  const load = () => loadLines(source, Object.values(counters), SPANS[chosen]);
  const live = useLive(`${source} ${chosen}`, load);
  /** @param {{ currentTarget: HTMLSelectElement }} event */
  const onChange = (event) => chosenSpan.set(event.currentTarget.selectedIndex);
  const choice = html`
    <select aria-label="Span of the charts" value=${chosen} onChange=${onChange}>
      ${SPANS.map((it, at) => html`<option value=${at}>${it.label}</option>`)}
    </select>`;
  return loaded(
    live,
    ({ rates, depths }) => html`
    <div class="columns">
      <${Trend} title="Message rates" names=${Object.keys(counters)} lines=${rates} format=${perSecond} aside=${choice} />
      ${!isExchange && html`<${Trend} title="Backlog" names=${Object.keys(DEPTHS)} lines=${depths} format=${count} />`}
    </div>`,
  );
}

/** @param {{ label: string, bars: { label: string, count: number }[] }} props */
export function Histogram({ label, bars }) {
  const labels = bars.map((it) => it.label);
  /** @param {Palette} colour */
  const options = (colour) => ({
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: [-0.5, bars.length - 0.5] }, y: FROM_ZERO },
    axes: axes(colour, {
      space: 54,
      incrs: [1, 2, 4, 8],
      values: (_, all) => all.map((at) => labels[at]),
    }),
    series: [
      {},
      {
        fill: colour("series-0"),
        points: { show: false },
        paths: uPlot.paths.bars?.({ size: [0.75, 80], radius: 0.06 }),
      },
    ],
  });
  const data = [[...bars.keys()], bars.map((it) => it.count)];
  return html`<${Plot} key=${labels.join()} label=${label} data=${data} options=${options} />`;
}
