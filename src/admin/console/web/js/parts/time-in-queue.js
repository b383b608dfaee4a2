// How long the messages of a queue have waited.

import { count, duration } from "../format.js";
import { html } from "../html.js";
import { Card, Empty, faint, Stats } from "./basics.js";
import { Histogram } from "./chart.js";

/** @import { Queue } from "../records.js" */

/** @param {Queue} queue */
export const oldest = (queue) =>
  queue.messages ? duration(queue.oldest_message_age_ms ?? 0) : faint("–");

/**
 * The broker counts waits in buckets, so it knows only between which bounds a quantile lies.
 * @type {(histogram: import("../records.js").TimeInQueue, share: number) => string}
 */
function quantile({ buckets, count: total }, share) {
  let below = 0;
  const at = buckets.findIndex((it) => {
    below += it.count;
    return below >= share * total;
  });
  const [low, high] = [buckets[at - 1]?.le_ms, buckets[at].le_ms];
  if (!low) return `up to ${duration(high ?? 0)}`;
  return high === null ? `over ${duration(low)}` : `${duration(low)} to ${duration(high)}`;
}

/** @param {{ queue: Queue }} props */
export function TimeInQueue({ queue: { time_in_queue: histogram } }) {
  if (!histogram?.count) {
    return html`
      <div class="card">
        <${Empty} icon="gauge" title="No waits measured yet">A message is counted when it is delivered.<//>
      </div>`;
  }
  const bars = histogram.buckets.map((it, at, all) => ({
    label: it.le_ms === null ? `>${duration(all[at - 1]?.le_ms ?? 0)}` : `≤${duration(it.le_ms)}`,
    count: it.count,
  }));
  const spoken = bars.filter((it) => it.count).map((it) => `${count(it.count)} waited ${it.label}`);
  return html`
    <${Card} title="Time in queue">
      <div class="padded">
        <${Stats} all=${[
          ["Measured", count(histogram.count)],
          ["Mean", duration(histogram.sum_ms / histogram.count)],
          ["Median", quantile(histogram, 0.5)],
          ["99th percentile", quantile(histogram, 0.99)],
        ]} />
      </div>
      <${Histogram} label="Histogram: ${spoken.join(", ")}" bars=${bars} />
    <//>`;
}
