// The lists of policies and of operator policies.

import { create, exactly, firstPage, hasTag, path, update } from "../api.js";
import { checkName, checkTargets, haveSameTargets } from "../checks.js";
import { count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button, Heading, pairs, Tabs } from "../parts/basics.js";
import { someNames } from "../parts/dependents.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { Field, TableField } from "../parts/form.js";
import { Listing } from "../parts/listing.js";
import { VhostField, vhostColumn } from "../parts/vhosts.js";

/** @import { Named, Policy, Table } from "../records.js" */

const QUEUE_TYPES = ["queues", "classic_queues", "quorum_queues", "streams"];
const LIMITS = {
  "message-ttl": 60000,
  "max-length": 100000,
  overflow: "reject-publish",
  "delivery-limit": 20,
};
const DROPPING = ["message-ttl", "max-length", "max-length-bytes", "max-age", "expires"];
const NAMES_SHOWN = 10;

const ORDINARY = {
  noun: "policy",
  plural: "policies",
  source: "policies",
  field: "policy",
  needs: "policymaker",
  appliesTo: ["all", ...QUEUE_TYPES, "exchanges"],
  /** @type {Record<string, unknown>} */
  usual: { ...LIMITS, "dead-letter-exchange": "", "alternate-exchange": "" },
  about:
    "A policy sets limits, expiry or dead-lettering for every queue whose name matches a pattern.",
};
/** @type {Kind} */
const OPERATOR = {
  noun: "operator policy",
  plural: "operator policies",
  source: "operator-policies",
  field: "operator_policy",
  needs: "administrator",
  appliesTo: QUEUE_TYPES,
  usual: LIMITS,
  about: "An operator policy sets limits that no argument or policy can raise.",
};

/** @typedef {typeof ORDINARY} Kind */

/** @type {(kind: Kind, policy: Named) => string} */
const policyPath = (kind, { vhost, name }) => kind.source + path`/${vhost}/${name}`;

/** @type {(kind: Kind, policy: Named) => import("../parts/dialog.js").Preview<string[]>} */
const governed = (kind, { vhost, name }) => ({
  load: () =>
    Promise.all(
      ["queue", "exchange"].map(async (noun) => {
        const query = { ...exactly([name]), search_in: kind.field, columns: "name" };
        const page = await firstPage(path`${noun}s/${vhost}`, NAMES_SHOWN, query);
        const some = { count: page.filtered_count, names: page.items.map((it) => it.name) };
        return some.count ? `${plural(some.count, noun)}: ${someNames(some)}` : "";
      }),
    ),
  show: (parts) =>
    html`<p>At present it applies to ${parts.filter(Boolean).join("; and to ") || "nothing"}.</p>`,
});

/**
 * The queues that a pattern matches, and the longest of them that hold messages.
 * @type {(vhost: string, pattern: string) => Promise<{ total: number, longest: string[] }>}
 */
async function matchedBy(vhost, pattern) {
  const order = { sort: "messages", sort_reverse: true, columns: "name,messages" };
  /** @param {object} filter */
  const list = (filter) => firstPage(path`queues/${vhost}`, NAMES_SHOWN, { ...order, ...filter });
  // A pattern that a list does not take may match any queue.
  const page = await list({ name: `(?-i)${pattern}`, use_regex: true }).catch((error) =>
    error.status === 400 ? list({}) : Promise.reject(error),
  );
  const filled = page.items.filter((it) => it.messages > 0);
  const longest = filled.map((it) => `${printable(it.name)} (${count(it.messages)})`);
  return { total: page.filtered_count, longest };
}

/** @type {(policy: Named, pattern: string, definition: Table, save: () => Promise<string>) => void} */
const askToDrop = (policy, pattern, definition, save) =>
  ask({
    title: "Limit queues that hold messages?",
    subject: policy,
    preview: {
      load: () => matchedBy(policy.vhost, pattern),
      show: ({ total, longest }) => html`
        <p><b>It may apply to ${plural(total, "queue")}.</b> The most messages are in: ${longest.join(", ") || "none"}.</p>`,
    },
    body: html`<p>What is beyond these limits may be dropped at once: ${pairs(definition)}</p>`,
    verb: "Apply limits",
    destroys: true,
    act: save,
  });

/** @type {(kind: Kind, old?: Policy) => void} A new one if there is no old. */
const askToEdit = (kind, old) =>
  ask({
    title: `${old ? "Edit" : "New"} ${kind.noun}`,
    subject: old,
    preview: old && governed(kind, old),
    verb: old ? "Save" : "Create policy",
    body: html`
      ${!old && html`<div class="fields"><${Field} label="Name" name="name" required /><${VhostField} /></div>`}
      <${Field} label="Pattern" name="pattern" value=${old?.pattern} required=${!old}
        hint="A regular expression over names, such as ^orders. Of those that match, the one with the highest priority applies." />
      <div class="fields">
        <${Field} label="Applies to" name="applies" value=${old?.["apply-to"]}
          options=${[...new Set([...kind.appliesTo, old?.["apply-to"] ?? "queues"])]} />
        <${Field} label="Priority" name="priority" type="number" value=${String(old?.priority ?? 0)} />
      </div>
      <${TableField} label="Definition" name="definition" usual=${kind.usual}
        value=${old && JSON.stringify(old.definition, null, 2)}  />
      <p class="faint">It takes effect at once. A lower TTL or length limit drops messages that are already queued.</p>`,
    async act({ vhost, name, pattern, applies, priority, definition: typed }) {
      const definition = parseTable("The definition", typed);
      const request = { pattern, "apply-to": applies, priority: Number(priority), definition };
      const policy = old ?? { vhost, name };
      if (!old) checkName(name);
      if (!old || !haveSameTargets(old.definition, definition)) {
        await checkTargets(policy.vhost, definition);
      }
      async function save() {
        await (old ? update : create)(policyPath(kind, policy), request);
        return `The ${kind.noun} was saved.`;
      }
      const mayDrop = applies !== "exchanges" && DROPPING.some((it) => it in definition);
      if (!mayDrop || !(await matchedBy(policy.vhost, pattern)).longest.length) return save();
      askToDrop(policy, pattern, definition, save);
    },
  });

/** @type {(kind: Kind, policy: Policy) => void} */
const askToRemove = (kind, policy) =>
  askToDelete({
    kind: kind.noun,
    subject: policy,
    target: policyPath(kind, policy),
    preview: governed(kind, policy),
    body: html`<p>These settings end at once, and the next ${kind.noun} that matches applies: ${pairs(policy.definition)}</p>`,
  });

/** @param {{ kind: Kind }} props */
function List({ kind }) {
  const mayEdit = hasTag(kind.needs);
  /** @type {import("../parts/listing.js").Column<Policy>[]} */
  const columns = [
    {
      label: "Name",
      sort: "name",
      cell: (it) => html`<span class="name">${printable(it.name)}</span>`,
    },
    ...vhostColumn(),
    {
      label: "Pattern",
      sort: "pattern",
      cell: (it) => html`<code>${printable(it.pattern)}</code>`,
    },
    { label: "Applies to", sort: "apply-to", cell: (it) => it["apply-to"] },
    { label: "Definition", cell: (it) => pairs(it.definition) },
    { label: "Priority", sort: "priority", isNumber: true, cell: (it) => it.priority },
    {
      label: "",
      isNumber: true,
      cell: (it) =>
        mayEdit &&
        html`
        <${Button} look="plain" onClick=${() => askToEdit(kind, it)}>Edit<//>
        <${Button} look="plain" icon="trash" label="Delete" onClick=${() => askToRemove(kind, it)} />`,
    },
  ];
  const add = html`<${Button} look="primary" icon="plus" onClick=${() => askToEdit(kind)}>New ${kind.noun}<//>`;
  return html`
    <${Listing} noun=${kind.plural} icon="scroll-text" source=${kind.source} inVhost="${kind.source}/*"
      searchIn="name,pattern" columns=${columns} action=${mayEdit && add}>${kind.about}<//>`;
}

export const Policies = () => html`
  <${Heading} title="Policies" />
  <${Tabs} all=${{
    Ordinary: () => html`<${List} kind=${ORDINARY} />`,
    Operator: () => html`<${List} kind=${OPERATOR} />`,
  }} />`;
