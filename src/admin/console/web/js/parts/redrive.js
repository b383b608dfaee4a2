// Sending dead letters back to the queues where they died. The filter is kept in the address.

import { useState } from "preact/hooks";
import { call, find, queuePath } from "../api.js";
import { clock, count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { REFRESH_MS, refresh, useLive } from "../live.js";
import { carryOut, PROGRESS_MS, plan } from "../redrive-plan.js";
import { replaceQuery, route } from "../route.js";
import { Store, useStore } from "../store.js";
import { Button, badge, Card, Empty, entity, Facts, loaded, Notice, Stats } from "./basics.js";
import { ask } from "./dialog.js";
import { Field, Form } from "./form.js";
import { table } from "./listing.js";

/** @import { Named, Redrive as RedriveProgress } from "../records.js" */
/** @import { Filter, Plan } from "../redrive-plan.js" */
/** @import { Values } from "./form.js" */

const FIELDS = {
  queue: "Died in queue",
  reason: "Reason",
  routing_key: "Original routing key",
  count: "At most",
  headers: "With headers",
};
const REASONS = [
  ["", "Any"],
  ["rejected", "Rejected"],
  ["expired", "Expired"],
  ["maxlen", "Queue was full"],
  ["delivery_limit", "Delivered too often"],
];

/** The latest dry run. It is shown only beside the queue and the filter that it was made for. */
const dryRun = new Store(/** @type {{ question: string, plan: Plan } | null} */ (null));

/** @type {(target: string, values: Values) => string} */
const questionOf = (target, values) =>
  JSON.stringify([target, ...Object.keys(FIELDS).map((name) => values[name] || "")]);

/** @type {(values: Values) => Filter} */
const filterOf = (values) => ({
  queue: values.queue || undefined,
  reason: values.reason || undefined,
  routing_key: values.routing_key || undefined,
  headers: values.headers ? parseTable("Headers", values.headers) : undefined,
  count: Number(values.count) || undefined,
});

/** @param {RedriveProgress} progress */
function outcome({ state, dry_run, moved, failed }) {
  if (state === "running") return badge("Running", "info");
  if (state !== "done") return badge(state === "cancelled" ? "Stopped" : "Stopped early", "warn");
  if (dry_run) return badge("Done");
  if (!moved) return badge("Nothing moved", failed ? "bad" : "warn");
  return failed ? badge("Partly moved", "warn") : badge("Done", "good");
}

/** @param {{ progress: RedriveProgress, vhost: string, plan?: Plan, stop?: () => Promise<void> }} props */
function Progress({ progress, vhost, plan, stop }) {
  const { dry_run, state, total, examined, matched, moved, failed, targets } = progress;
  /** @type {import("./listing.js").Column<RedriveProgress["targets"][number]>[]} */
  const columns = [
    {
      label: "Back to",
      cell: (it) =>
        it.exists
          ? entity("queue", vhost, it.queue)
          : html`${printable(it.queue)} ${badge("missing", "bad")}`,
    },
    { label: "Matched", isNumber: true, cell: (it) => count(it.count) },
  ];
  const figures = {
    Matched: matched,
    ...(plan && { "Would move": plan.moves, "Would stay": matched - plan.moves }),
    ...(!dry_run && { Moved: moved, Failed: failed }),
  };
  return html`
    <${Card} title=${dry_run ? "Dry run" : "Latest redrive"} aside=${outcome(progress)}>
      <div class="stack padded">
        <progress aria-label="Progress" max=${total || 1} value=${state === "done" ? total || 1 : examined} />
        <${Stats} all=${[
          ["Examined", count(examined), `of ${count(total)}`],
          ...Object.entries(figures).map(([label, value]) => [label, count(value)]),
        ]} />
        ${plan && html`<p class="faint">As of ${clock(plan.at)}. A dry run moves nothing.</p>`}
        ${failed > 0 && html`<${Notice} tone="warn">${plural(failed, "message")} ${dry_run ? "would stay" : "stayed"} here, as the target is missing or full.<//>`}
        ${state === "too_scattered" && html`<${Notice} tone="warn">The matches are too scattered among other messages to go on. Nothing is lost; try a wider filter.<//>`}
        ${state === "running" && html`<${Form} submit=${stop} buttons=${html`<${Button} type="submit">Stop<//>`} />`}
      </div>
      ${targets.length > 0 && table(columns, targets, (it) => it.queue)}
    <//>`;
}

/** @param {number} more Those that are tried, though the dry run found no place for them. */
const doubtful = (more) =>
  more > 0 &&
  html`<${Notice} tone="warn">Up to ${count(more)} more will move, if their queue exists and has room by then.<//>`;

/** @type {(queue: Named, target: string, values: Values) => void} */
function askToRedrive(queue, target, values) {
  const filter = filterOf(values);
  const given = Object.entries(FIELDS).filter(([name]) => values[name]);
  const facts = given.map(([name, label]) => [
    label,
    html`<code>${printable(values[name])}</code>`,
  ]);
  ask({
    title: "Redrive these dead letters?",
    subject: queue,
    preview: {
      load: () => plan(target, filter),
      everyMs: 0,
      show: ({ found, moves, runs }) => html`
        <${Facts} all=${facts.length ? facts : [["Filter", "none, so all dead letters match"]]} />
        <p><b>${plural(moves, "message")} will move</b>, of ${count(found.total)} that are ready.
          ${" "}Each goes back to the queue where it died, whose consumers will get it again.</p>
        ${moves > 0 && doubtful(runs.reduce((sum, it) => sum + (it.count ?? 0), 0) - moves)}`,
      forbids: ({ found, moves }) =>
        !moves && (found.matched ? "Their queues are missing or full." : "No dead letter matches."),
    },
    verb: "Redrive",
    async act(_, planned) {
      dryRun.set(null);
      const moved = await carryOut(target, planned);
      if (moved !== undefined)
        return `Moved ${plural(moved, "message")}, to one queue after another.`;
    },
  });
}

/** @param {{ queue: Named }} props */
export function Redrive({ queue }) {
  const [target, { query }] = [`${queuePath(queue)}/redrive`, route.value];
  const [isRunning, setRunning] = useState(false);
  async function load() {
    /** @type {RedriveProgress | null} */
    const progress = await find(target);
    setRunning(progress?.state === "running");
    return progress;
  }
  const live = useLive(target, load, isRunning ? PROGRESS_MS : REFRESH_MS);
  const stop = () => call("DELETE", target).then(refresh);
  /** @param {{ target: HTMLInputElement }} event */
  const onInput = ({ target: { name, value } }) => replaceQuery({ [name]: value });
  /** @param {Values} values */
  async function submit(values) {
    if (!values.dry_run) return askToRedrive(queue, target, values);
    dryRun.set({
      question: questionOf(target, values),
      plan: await plan(target, filterOf(values)),
    });
    refresh();
  }
  const tried = useStore(dryRun);
  /** @param {RedriveProgress | null} latest The broker's, which may be a dry run with any filter. */
  function show(latest) {
    if (latest && (latest.state === "running" || !latest.dry_run)) {
      return html`<${Progress} progress=${latest} vhost=${queue.vhost} stop=${stop} />`;
    }
    if (tried?.question === questionOf(target, query)) {
      return html`<${Progress} progress=${tried.plan.found} plan=${tried.plan} vhost=${queue.vhost} />`;
    }
    return html`
      <div class="card">
        <${Empty} icon="refresh-cw" title="No dry run with this filter">A dry run shows what would move, and where to.<//>
      </div>`;
  }
  /** @type {(name: keyof typeof FIELDS, rest: object) => unknown} */
  const field = (name, rest) =>
    html`<${Field} label=${FIELDS[name]} name=${name} value=${query[name]} ...${rest} />`;
  const buttons = html`
    <${Button} type="submit" name="dry_run" value="yes" disabled=${isRunning}>Dry run<//>
    <${Button} type="submit" look="primary" disabled=${isRunning}>Redrive…<//>`;
  return html`
    <div class="columns">
      <${Card} title="Send dead letters back">
        <${Form} submit=${submit} buttons=${buttons} onInput=${onInput}>
          <p class="faint">A message leaves this queue only once the queue where it died has confirmed it.</p>
          <div class="fields">
            ${field("queue", { placeholder: "Any" })}
            ${field("reason", { options: REASONS })}
            ${field("routing_key", { placeholder: "Any" })}
            ${field("count", { type: "number", min: 1, placeholder: "All" })}
          </div>
          ${field("headers", { rows: 2, placeholder: "Any", hint: 'JSON, such as {"tenant": "acme"}.' })}
        <//>
      <//>
      <div>${loaded(live, show)}</div>
    </div>`;
}
