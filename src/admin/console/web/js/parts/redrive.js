// Sending dead letters back to the queues where they died.

import { useState } from "preact/hooks";
import { call, find, queuePath } from "../api.js";
import { count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { REFRESH_MS, refresh, useLive } from "../live.js";
import { Button, badge, Card, Empty, entity, loaded, Notice, Stats } from "./basics.js";
import { ask } from "./dialog.js";
import { Field, Form } from "./form.js";
import { table } from "./listing.js";

/** @import { Named, Redrive as RedriveProgress } from "../records.js" */

const PROGRESS_MS = 400;
const REASONS = [
  ["", "Any"],
  ["rejected", "Rejected"],
  ["expired", "Expired"],
  ["maxlen", "Queue was full"],
  ["delivery_limit", "Delivered too often"],
];
const STATES = {
  running: ["Running", "info"],
  done: ["Done", "good"],
  cancelled: ["Stopped", "warn"],
  too_scattered: ["Stopped early", "warn"],
};

/** @param {{ progress: RedriveProgress, vhost: string, stop: () => Promise<void> }} props */
function Progress({ progress, vhost, stop }) {
  const [label, tone] = STATES[progress.state];
  /** @type {import("./listing.js").Column<RedriveProgress["targets"][number]>[]} */
  const columns = [
    {
      label: "Back to",
      cell: (it) =>
        it.exists
          ? entity("queue", vhost, it.queue)
          : html`${printable(it.queue)} ${badge("missing", "bad")}`,
    },
    { label: "Messages", isNumber: true, cell: (it) => count(it.count) },
  ];
  const outcome = progress.dry_run
    ? [["Would stay", count(progress.failed)]]
    : [
        ["Moved", count(progress.moved)],
        ["Failed", count(progress.failed)],
      ];
  return html`
    <${Card} title=${progress.dry_run ? "Dry run" : "Redrive"} aside=${badge(label, tone)}>
      <div class="stack padded">
        <progress aria-label="Progress" max=${progress.total || 1} value=${progress.state === "done" ? progress.total || 1 : progress.examined} />
        <${Stats} all=${[["Examined", count(progress.examined), `of ${count(progress.total)}`], ["Matched", count(progress.matched)], ...outcome]} />
        ${progress.dry_run && html`<p class="faint">A dry run moves nothing.</p>`}
        ${progress.failed > 0 && html`<${Notice} tone="warn">${plural(progress.failed, "message")} ${progress.dry_run ? "would stay" : "stayed"} here, as the target is missing or full.<//>`}
        ${progress.state === "too_scattered" && html`<${Notice} tone="warn">The matches are too scattered among other messages to go on. Nothing is lost; try a wider filter.<//>`}
        ${progress.state === "running" && html`<${Form} submit=${stop} buttons=${html`<${Button} type="submit">Stop<//>`} />`}
      </div>
      ${progress.targets.length > 0 && table(columns, progress.targets)}
    <//>`;
}

/** @param {{ queue: Named }} props */
export function Redrive({ queue }) {
  const target = `${queuePath(queue)}/redrive`;
  const [isRunning, setRunning] = useState(false);
  async function load() {
    /** @type {RedriveProgress | null} */
    const progress = await find(target);
    setRunning(progress?.state === "running");
    return progress;
  }
  const live = useLive(target, load, isRunning ? PROGRESS_MS : REFRESH_MS);
  const stop = () => call("DELETE", target).then(refresh);
  /** @param {import("./form.js").Values} values */
  async function submit(values) {
    const filter = {
      queue: values.queue || undefined,
      reason: values.reason || undefined,
      routing_key: values.routing_key || undefined,
      headers: values.headers ? parseTable("Headers", values.headers) : undefined,
    };
    const request = { ...filter, count: Number(values.count) || undefined, wait_ms: PROGRESS_MS };
    if (values.dry_run) return call("POST", target, { ...request, dry_run: true }).then(refresh);
    const which = Object.values(filter).some(Boolean) ? "matching dead letter" : "dead letter";
    ask({
      title: request.count
        ? `Redrive up to ${plural(request.count, which)}?`
        : `Redrive all ${which}s?`,
      body: html`
        <p class="subject">${printable(queue.name)}</p>
        <p>Each goes back to the queue where it died, whose consumers will get it again.</p>`,
      verb: "Redrive",
      act: () => call("POST", target, request).then(() => undefined),
    });
  }
  const buttons = html`
    <${Button} type="submit" name="dry_run" value="yes" disabled=${isRunning}>Dry run<//>
    <${Button} type="submit" look="primary" disabled=${isRunning}>Redrive…<//>`;
  const none = html`
    <div class="card">
      <${Empty} icon="refresh-cw" title="No redrive yet">A dry run shows what would move, and where to.<//>
    </div>`;
  return html`
    <div class="columns">
      <${Card} title="Send dead letters back">
        <${Form} submit=${submit} buttons=${buttons}>
          <p class="faint">A message leaves this queue only once the queue where it died has confirmed it.</p>
          <div class="fields">
            <${Field} label="Died in queue" name="queue" placeholder="Any" />
            <${Field} label="Reason" name="reason" options=${REASONS} />
            <${Field} label="Original routing key" name="routing_key" placeholder="Any" />
            <${Field} label="At most" name="count" type="number" min="1" placeholder="All" />
          </div>
          <${Field} label="With headers" name="headers" rows=${2} placeholder='{"tenant": "acme"}' />
        <//>
      <//>
      <div>${loaded(live, (progress) => (progress ? html`<${Progress} progress=${progress} vhost=${queue.vhost} stop=${stop} />` : none))}</div>
    </div>`;
}
