// The list of virtual hosts, and one with its limits and permissions.

import { call, create, firstPage, get, hasTag, path, update } from "../api.js";
import { checkName } from "../checks.js";
import { bytes, count, perSecond, plural, printable, rateOf } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, badge, faint, Heading, loaded, Notice, nameLink, Stats } from "../parts/basics.js";
import { Trends } from "../parts/chart.js";
import { ask } from "../parts/dialog.js";
import { Check, Field } from "../parts/form.js";
import { Limits } from "../parts/limits.js";
import { Listing } from "../parts/listing.js";
import { Permissions } from "../parts/permissions.js";
import { link, linkBack } from "../route.js";
import { countColumn, rateColumn } from "./queues.js";

/** @import { Limits as LimitValues, Page, Vhost as Record } from "../records.js" */

const LIMITS = ["max-connections", "max-queues", "max-stored-bytes"];

/** @param {string} name */
const vhostPath = (name) => path`vhosts/${name}`;

/** @param {Record} it */
const marks = (it) => html`
  <span class="pairs">
    ${it.blocked && badge("quota reached", "bad")}
    ${it.tracing && badge("traced", "warn")}
    ${it.protected_from_deletion && badge("protected")}
    ${it.default_queue_type && badge(`${it.default_queue_type} by default`)}
    ${it.tags.map((tag) => badge(printable(tag), "info"))}
    ${printable(it.description)}
  </span>`;

/** @param {Record} [old] A new one if there is none. */
const askToEdit = (old) =>
  ask({
    title: old ? "Edit virtual host" : "New virtual host",
    subject: old,
    verb: old ? "Save" : "Create virtual host",
    body: html`
      ${!old && html`<${Field} label="Name" name="name" required hint="You get all permissions in it." />`}
      <${Field} label="Description" name="description" value=${old?.description} />
      <div class="fields">
        <${Field} label="Tags" name="tags" value=${old?.tags.join(", ")} />
        <${Field} label="Default queue type" name="type" value=${old?.default_queue_type}
          options=${[["", "None"], "classic", "quorum", "stream"]} />
      </div>
      <${Check} label="Protect from deletion" name="protects" checked=${old?.protected_from_deletion} />
      <${Check} label="Trace every message to amq.rabbitmq.trace" name="traces" checked=${old?.tracing} />`,
    async act({ name = old?.name ?? "", description, tags, type, protects, traces }) {
      if (!old) checkName(name);
      await (old ? update : create)(vhostPath(name), {
        description,
        tags: tags
          .split(",")
          .map((it) => it.trim())
          .filter(Boolean),
        default_queue_type: type,
        protected_from_deletion: !!protects,
        tracing: !!traces,
      });
      return ["The virtual host was saved.", link(vhostPath(name))];
    },
  });

/** @param {string} name */
const askToRemove = (name) =>
  ask({
    title: "Delete this virtual host?",
    subject: { name },
    preview: {
      /** @type {() => Promise<[Record, Page<unknown>, Page<unknown>]>} */
      load: () =>
        Promise.all([
          get(vhostPath(name)),
          firstPage(path`queues/${name}`, 1),
          firstPage(`${vhostPath(name)}/connections`, 1),
        ]),
      show: ([vhost, queues, connections]) => html`
        <p><b>${plural(queues.total_count, "queue")} with ${plural(vhost.messages, "message")} will go</b>,
          ${" "}and so will its exchanges, policies and permissions. This closes ${plural(connections.total_count, "connection")}.</p>`,
      forbids: ([vhost]) => vhost.protected_from_deletion && "It is protected from deletion.",
    },
    body: html`<${Field} label="Type its name to confirm" name="typed" required hint="This cannot be undone." />`,
    verb: "Delete virtual host",
    destroys: true,
    async act({ typed }) {
      if (typed !== name) throw new Error("That is not its name.");
      await call("DELETE", vhostPath(name));
      return ["The virtual host was deleted.", linkBack("vhosts")];
    },
  });

/** @type {import("../parts/listing.js").Column<Record>[]} */
const COLUMNS = [
  { label: "Name", sort: "name", cell: (it) => nameLink(link(vhostPath(it.name)), it.name) },
  { label: "About", cell: marks },
  countColumn("Messages", "messages"),
  {
    label: "Quota",
    sort: "stored_bytes",
    isNumber: true,
    cell: (it) =>
      it.max_stored_bytes === undefined
        ? faint("none")
        : `${bytes(it.stored_bytes)} of ${bytes(it.max_stored_bytes)}`,
  },
  rateColumn("In", "publish"),
  rateColumn("Out", "deliver_get"),
];

export const Vhosts = () => html`
  <${Heading} title="Virtual hosts">
    ${hasTag("administrator") && html`<${Button} look="primary" icon="plus" onClick=${() => askToEdit()}>New virtual host<//>`}
  <//>
  <${Listing} noun="virtual hosts" icon="boxes" source="vhosts" columns=${COLUMNS}>
    You have no permissions in any virtual host.
  <//>`;

/** @param {{ name: string }} props */
export function Vhost({ name }) {
  const limitsPath = path`vhost-limits/${name}`;
  /** @type {import("../live.js").Live<[Record, { value: LimitValues }[]]>} */
  const live = useLive(name, () => Promise.all([get(vhostPath(name)), get(limitsPath)]));
  const mayEdit = hasTag("administrator");
  return loaded(
    live,
    ([vhost, [limits]]) => html`
    <${Heading} title=${name} parent=${["Virtual hosts", "vhosts"]} about=${marks(vhost)}>
      <a class="button" href=${link("queues", { vhost: name })}>Show its queues</a>
      ${
        mayEdit &&
        html`
        <${Button} onClick=${() => askToEdit(vhost)}>Edit virtual host<//>
        <${Button} look="risky" icon="trash" onClick=${() => askToRemove(name)}>Delete virtual host…<//>`
      }
    <//>
    ${vhost.blocked && html`<${Notice}>It has reached its quota, so its publishers are blocked until a tenth of that is free.<//>`}
    <${Stats} all=${[
      ["Published", perSecond(rateOf(vhost.message_stats, "publish"))],
      ["Delivered", perSecond(rateOf(vhost.message_stats, "deliver_get"))],
      ["Messages", count(vhost.messages)],
      ...(vhost.max_stored_bytes === undefined
        ? []
        : [["Stored", bytes(vhost.stored_bytes), `of ${bytes(vhost.max_stored_bytes)}`]]),
    ]} />
    <${Trends} source=${vhostPath(name)} />
    <${Limits} name=${name} target=${limitsPath} names=${LIMITS} limits=${limits?.value ?? {}} />
    ${mayEdit && html`<${Permissions} vhost=${name} />`}`,
  );
}
