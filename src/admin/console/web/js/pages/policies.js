// The list of policies.

import { call, create, hasTag, path } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Button, Heading, pairs } from "../parts/basics.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { Field, TableField } from "../parts/form.js";
import { Listing } from "../parts/listing.js";
import { VhostField, vhostColumn } from "../parts/vhosts.js";

/** @import { Named, Policy } from "../records.js" */

const APPLIES_TO = ["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"];
const USUAL_KEYS = {
  "message-ttl": 60000,
  "max-length": 100000,
  overflow: "reject-publish",
  "dead-letter-exchange": "",
  "delivery-limit": 20,
  "alternate-exchange": "",
};

/** @param {Named} policy */
const policyPath = ({ vhost, name }) => path`policies/${vhost}/${name}`;

/** @param {Policy} [old] A new one if there is none. */
const askToEdit = (old) =>
  ask({
    title: old ? "Edit policy" : "New policy",
    verb: old ? "Save" : "Create policy",
    body: html`
      ${
        old
          ? html`<p class="subject">${printable(old.name)}</p>`
          : html`<div class="fields"><${Field} label="Name" name="name" required /><${VhostField} /></div>`
      }
      <${Field} label="Pattern" name="pattern" value=${old?.pattern} placeholder="^orders" required
        hint="A regular expression over names. Of the policies that match, the one with the highest priority applies." />
      <div class="fields">
        <${Field} label="Applies to" name="applies" options=${APPLIES_TO} value=${old?.["apply-to"]} />
        <${Field} label="Priority" name="priority" type="number" value=${String(old?.priority ?? 0)} />
      </div>
      <${TableField} label="Definition" name="definition" usual=${USUAL_KEYS}
        value=${old && JSON.stringify(old.definition, null, 2)} />`,
    async act({ vhost, name, pattern, applies, priority, definition }) {
      const request = {
        pattern,
        "apply-to": applies,
        priority: Number(priority),
        definition: parseTable("The definition", definition),
      };
      await (old
        ? call("PUT", policyPath(old), request)
        : create(policyPath({ vhost, name }), request));
      return "The policy was saved.";
    },
  });

/** @param {Policy} policy */
const askToRemove = (policy) =>
  askToDelete({
    kind: "policy",
    name: policy.name,
    target: policyPath(policy),
    effect: "What it matches loses these settings at once.",
  });

export function Policies() {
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
        hasTag("policymaker") &&
        html`
        <${Button} look="plain" onClick=${() => askToEdit(it)}>Edit<//>
        <${Button} look="plain" icon="trash" label="Delete policy" onClick=${() => askToRemove(it)} />`,
    },
  ];
  return html`
    <${Heading} title="Policies">
      ${hasTag("policymaker") && html`<${Button} look="primary" icon="plus" onClick=${() => askToEdit()}>New policy<//>`}
    <//>
    <${Listing} noun="policies" icon="scroll-text" source="policies" inVhost="policies/*"
      searchIn="name,pattern" columns=${columns}>
      A policy sets limits, expiry or dead-lettering for every queue whose name matches a pattern.
    <//>`;
}
