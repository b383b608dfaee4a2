// The permissions and topic permissions of one user, or in one virtual host.

import { create, currentUser, get, path, update, vhosts } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { link } from "../route.js";
import { Button, Card, Empty, faint, loaded, Notice, nameLink } from "./basics.js";
import { ask, askToDelete } from "./dialog.js";
import { Field } from "./form.js";
import { table } from "./listing.js";
import { VhostField } from "./vhosts.js";

/** @import { Permission } from "../records.js" */
/** @typedef {{ user: string, vhost?: undefined } | { vhost: string, user?: undefined }} Owner */

const ORDINARY = {
  title: "Permissions",
  noun: "permission",
  source: "permissions",
  rights: ["Configure", "Write", "Read"],
  hint: "Each is a regular expression over names. An empty one allows nothing.",
  none: "A user can open a virtual host only with a permission in it.",
  loss: "The user loses access to this virtual host, and its consumers there are closed.",
};
/** @type {Kind} */
const TOPIC = {
  title: "Topic permissions",
  noun: "topic permission",
  source: "topic-permissions",
  rights: ["Write", "Read"],
  hint: "Each is a regular expression over routing keys, in which {username} and {vhost} stand for those.",
  none: "Without one, a user may use any routing key on a topic exchange.",
  loss: "The user may then use any routing key on this exchange.",
};

/** @typedef {typeof ORDINARY} Kind */

/** @type {(kind: Kind, it: { vhost: string, user: string }) => string} */
const pathOf = (kind, { vhost, user }) => kind.source + path`/${vhost}/${user}`;

/** @param {Permission} it */
const subjectOf = ({ user, vhost, exchange }) => ({
  name: exchange === undefined ? user : `${user} on ${exchange}`,
  vhost,
});

/** @type {(kind: Kind, old?: Permission) => import("../html.js").Content} */
const patternFields = (kind, old) => html`
  ${kind.rights.map((it) => html`<${Field} label=${it} name=${it.toLowerCase()} value=${old?.[it.toLowerCase()] ?? ".*"} />`)}
  <p class="faint">${kind.hint}</p>`;

/** @type {(kind: Kind, owner: Owner, open: string[]) => void} `open` are the virtual hosts to offer. */
const askToAdd = (kind, owner, open) =>
  ask({
    title: `Add a ${kind.noun}`,
    subject: { name: owner.user ?? owner.vhost },
    verb: "Add",
    body: html`
      ${owner.user === undefined ? html`<${Field} label="User" name="user" required />` : html`<${VhostField} options=${open} />`}
      ${kind === TOPIC && html`<${Field} label="Exchange" name="exchange" required />`}
      ${patternFields(kind)}`,
    async act({ vhost, user, ...rest }) {
      await create(
        pathOf(kind, { vhost: owner.vhost ?? vhost, user: owner.user ?? user }),
        rest,
      ).catch((error) => {
        throw error.status === 412
          ? new Error(`There is such a ${kind.noun} already. Edit that.`)
          : error;
      });
      return `The ${kind.noun} was added.`;
    },
  });

/** @type {(kind: Kind, old: Permission) => void} */
const askToEdit = (kind, old) =>
  ask({
    title: `Edit this ${kind.noun}`,
    subject: subjectOf(old),
    verb: "Save",
    body: patternFields(kind, old),
    async act(patterns) {
      await update(pathOf(kind, old), { ...patterns, exchange: old.exchange });
      return `The ${kind.noun} was saved.`;
    },
  });

/** @type {(kind: Kind, it: Permission) => void} */
const askToRemove = (kind, it) =>
  askToDelete({
    kind: kind.noun,
    subject: subjectOf(it),
    target: pathOf(kind, it) + (it.exchange === undefined ? "" : path`/${it.exchange}`),
    body: html`
      <p>${kind.loss}</p>
      ${it.user === currentUser.value?.name && html`<${Notice} tone="warn">This is your own.<//>`}`,
  });

/** @param {{ kind: Kind, owner: Owner }} props */
function Grants({ kind, owner }) {
  const ofUser = owner.user !== undefined;
  const source = (ofUser ? path`users/${owner.user}/` : path`vhosts/${owner.vhost}/`) + kind.source;
  /** @type {import("../live.js").Live<Permission[]>} */
  const live = useLive(source, () => get(source));
  /** @type {import("./listing.js").Column<Permission>[]} */
  const columns = [
    ofUser
      ? { label: "Virtual host", cell: (it) => nameLink(link(path`vhosts/${it.vhost}`), it.vhost) }
      : { label: "User", cell: (it) => nameLink(link(path`users/${it.user}`), it.user) },
    ...[...(kind === TOPIC ? ["Exchange"] : []), ...kind.rights].map((label) => ({
      label,
      cell(/** @type {Permission} */ it) {
        const text = it[label.toLowerCase()];
        return text ? html`<code>${printable(text)}</code>` : faint("nothing");
      },
    })),
    {
      label: "",
      isNumber: true,
      // The path for an exchange without a name would be that of all the user's topic permissions.
      cell: (it) => html`
        <${Button} look="plain" onClick=${() => askToEdit(kind, it)}>Edit<//>
        <${Button} look="plain" icon="trash" label="Delete" disabled=${it.exchange === ""} onClick=${() => askToRemove(kind, it)} />`,
    },
  ];
  const isTaken = (/** @type {string} */ vhost) =>
    kind === ORDINARY && ofUser && live.data?.some((it) => it.vhost === vhost);
  const open = vhosts.value.filter((it) => !isTaken(it));
  const add = html`<${Button} icon="plus" onClick=${() => askToAdd(kind, owner, open)}>Add ${kind.noun}<//>`;
  const none = html`<${Empty} icon="users" title="No ${kind.noun}s">${kind.none}<//>`;
  return html`
    <${Card} title=${kind.title} aside=${live.data && open.length > 0 && add}>
      ${loaded(live, (all) => (all.length ? table(columns, all, (it) => [it.vhost, it.user, it.exchange]) : none))}
    <//>`;
}

/** @param {Owner} owner */
export const Permissions = (owner) =>
  [ORDINARY, TOPIC].map((kind) => html`<${Grants} kind=${kind} owner=${owner} />`);
