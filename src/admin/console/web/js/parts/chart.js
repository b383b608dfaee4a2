// Charts: figures over time, and a histogram.

import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { compact, count, perSecond, rateOf } from "../format.js";
import { html } from "../html.js";
import { useStore } from "../store.js";
import { theme } from "../theme.js";
import { Card } from "./basics.js";

const HEIGHT = 200;
const SHORTEST_S = 60;
const LONGEST_S = 600;
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

/** @typedef {(name: string, opacity?: number) => string} Palette */
/** @typedef {{ time: number, values: Record<string, number> }} Sample */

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

/**
 * The broker keeps no history, so a chart has what this tab has seen.
 * @param {Sample[]} samples
 * @param {{ message_stats?: import("../records.js").Stats }} record
 * @param {import("../records.js").Backlog} backlog
 * @returns {Sample[]}
 */
export function withSample(samples, { message_stats }, backlog) {
  const time = Date.now() / 1000;
  const values = {
    Published: rateOf(message_stats, "publish"),
    Delivered: rateOf(message_stats, "deliver_get"),
    Acknowledged: rateOf(message_stats, "ack"),
    Ready: backlog.messages_ready,
    Unacked: backlog.messages_unacknowledged,
  };
  return [...samples.filter((it) => it.time > time - LONGEST_S), { time, values }];
}

/** @param {{ title: string, names: string[], samples: Sample[], format: typeof count }} props */
function Trend({ title, names, samples, format }) {
  const series = names.map((name) => samples.map((it) => it.values[name]));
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
    axes: axes(colour, { space: 90, values: (_, all) => all.map((it) => clock.format(it * 1000)) }),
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
        value: ({ data }, value, index) => format(value ?? data[index][data[index].length - 1]),
      })),
    ],
  });
  const data = [samples.map((it) => it.time), ...series];
  return html`<${Card} title=${title}><${Plot} label=${title} data=${data} options=${options} /><//>`;
}

/** @param {{ samples: Sample[] }} props */
export const Trends = ({ samples }) => html`
  <div class="columns">
    <${Trend} title="Message rates" names=${["Published", "Delivered", "Acknowledged"]}
      samples=${samples} format=${perSecond} />
    <${Trend} title="Backlog" names=${["Ready", "Unacked"]} samples=${samples} format=${count} />
  </div>`;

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
