// Definitions out and in. A file passes as text, so that none of its numbers is altered.

import { useState } from "preact/hooks";
import { get, keepingAdministrator, path, send, vhosts } from "../api.js";
import { count, printable } from "../format.js";
import { html } from "../html.js";
import { Button, Card, Facts, Heading, Notice } from "../parts/basics.js";
import { someNames } from "../parts/dependents.js";
import { ask } from "../parts/dialog.js";
import { Field, Form } from "../parts/form.js";

/** @import { Values } from "../parts/form.js" */

const NAMES_SHOWN = 10;

/** @param {string} vhost Empty for the whole broker. */
const pathOf = (vhost) => (vhost ? path`definitions/${vhost}` : "definitions");

/** @param {{ label: string }} props */
const Scope = ({ label }) => html`
  <${Field} label=${label} name="vhost"
    options=${[["", "The whole broker"], ...vhosts.value.map((it) => [it, `Virtual host ${printable(it)}`])]} />`;

/** @param {Values} values */
async function download({ vhost }) {
  const file = new Blob([await send("GET", pathOf(vhost))], { type: "application/json" });
  const name = ["definitions", vhost, new Date().toISOString().slice(0, 10)].filter(Boolean);
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: `${name.join("-")}.json` }).click();
  URL.revokeObjectURL(href);
}

/** @type {(text: string) => [name: string, entries: any[]][]} */
function sectionsOf(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch (error) {
    throw new Error(`The file is not JSON: ${/** @type {Error} */ (error).message}`);
  }
  const sections = Object.entries(file ?? {}).filter(([, it]) => Array.isArray(it) && it.length);
  if (!sections.length) throw new Error("The file has no definitions.");
  return sections;
}

/** @type {(file: File, vhost: string, report: (skipped: string[]) => void) => Promise<void>} */
async function askToImport(file, vhost, report) {
  const text = await file.text();
  const sections = sectionsOf(text);
  const users = new Set(vhost ? [] : new Map(sections).get("users")?.map((it) => it?.name));
  ask({
    title: "Import these definitions?",
    subject: { name: file.name, vhost: vhost || undefined },
    preview: {
      /** @type {() => Promise<{ name: string }[]>} */
      load: () => get("users?columns=name"),
      show(present) {
        const names = present.map((it) => it.name).filter((it) => users.has(it));
        const some = { count: names.length, names: names.slice(0, NAMES_SHOWN) };
        return html`
          <${Facts} all=${sections.map(([name, entries]) => [printable(name), count(entries.length)])} />
          ${some.count > 0 && html`<${Notice} tone="warn"><b>These users get the file's passwords and tags:</b> ${someNames(some)}.<//>`}`;
      },
    },
    body: html`<p>Permissions, policies and limits replace those of the same name. Queues and exchanges that exist stay as they are, and nothing is deleted.</p>`,
    verb: "Import",
    async act() {
      const answer = await send("POST", keepingAdministrator(pathOf(vhost)), text);
      report(answer ? JSON.parse(answer).skipped : []);
      return "The definitions were imported.";
    },
  });
}

export function Definitions() {
  const [skipped, setSkipped] = useState(/** @type {string[]} */ ([]));
  /** @param {{ file: File, vhost: string }} values */
  const submit = ({ file, vhost }) => askToImport(file, vhost, setSkipped);
  return html`
    <${Heading} title="Definitions" about="Users, virtual hosts, policies, exchanges, queues and bindings, in RabbitMQ's format. Messages are not among them." />
    <div class="columns">
      <${Card} title="Export">
        <${Form} submit=${download} buttons=${html`<${Button} type="submit" look="primary" icon="download">Download<//>`}>
          <${Scope} label="Export from" />
          <p class="faint">The whole broker's file has password hashes, so keep it private.</p>
        <//>
      <//>
      <${Card} title="Import">
        <${Form} submit=${submit} buttons=${html`<${Button} type="submit" look="primary" icon="upload">Import…<//>`}>
          <${Scope} label="Import into" />
          <div class="field"><label for="file">File</label><input id="file" name="file" type="file" required /></div>
          <p class="faint">A file is taken whole or not at all.</p>
        <//>
      <//>
    </div>
    ${
      skipped.length > 0 &&
      html`
      <${Card} title="Not imported as they were">
        <ul class="padded">${skipped.map((it) => html`<li><code>${printable(it)}</code></li>`)}</ul>
      <//>`
    }`;
}
