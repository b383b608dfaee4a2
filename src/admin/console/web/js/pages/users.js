// The list of users, and one user with its permissions.

import { call, create, get, path } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, badge, Card, Empty, faint, Heading, loaded, nameLink } from "../parts/basics.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { Field } from "../parts/form.js";
import { Listing, table } from "../parts/listing.js";
import { VhostField } from "../parts/vhosts.js";
import { go, link } from "../route.js";

/** @import { Permission, User as Record } from "../records.js" */
/** @import { Column } from "../parts/listing.js" */

const RIGHTS = /** @type {const} */ ([
  ["configure", "Configure"],
  ["write", "Write"],
  ["read", "Read"],
]);

/** @param {Record} user */
const tags = (user) =>
  user.tags.length
    ? html`<span class="pairs">${user.tags.map((it) => badge(printable(it)))}</span>`
    : faint("no tags: AMQP only");

/** @param {Record} [user] A new one if there is none. */
const askToEdit = (user) =>
  ask({
    title: user ? "Edit user" : "New user",
    verb: user ? "Save" : "Create user",
    body: html`
      ${!user && html`<${Field} label="Name" name="name" required />`}
      <${Field} label="Password" name="password" type="password" autocomplete="new-password"
        required=${!user} placeholder=${user && "Unchanged"} />
      <${Field} label="Tags" name="tags" value=${user?.tags.join(", ")}
        hint="The console needs one of management, policymaker, monitoring and administrator." />`,
    async act({ name = user?.name ?? "", password, tags }) {
      const request = {
        password: password || undefined,
        tags: tags.split(/[\s,]+/).filter(Boolean),
      };
      const target = path`users/${name}`;
      await (user ? call("PUT", target, request) : create(target, request));
      go(link(target));
      return "The user was saved.";
    },
  });

/** @type {Column<Record>[]} */
const COLUMNS = [
  { label: "Name", sort: "name", cell: (it) => nameLink(link(path`users/${it.name}`), it.name) },
  { label: "Tags", cell: tags },
];

export const Users = () => html`
  <${Heading} title="Users"><${Button} look="primary" icon="plus" onClick=${() => askToEdit()}>New user<//><//>
  <${Listing} noun="users" icon="users" source="users" columns=${COLUMNS} />`;

/** @type {(user: string, old?: Permission) => void} */
const askToGrant = (user, old) =>
  ask({
    title: "Set permissions",
    verb: "Save",
    body: html`
      <${VhostField} value=${old?.vhost} />
      ${RIGHTS.map(([right, label]) => html`<${Field} label=${label} name=${right} value=${old?.[right] ?? ".*"} />`)}
      <p class="faint">Each is a regular expression over names. An empty one allows nothing.</p>`,
    async act({ vhost, ...patterns }) {
      await call("PUT", path`permissions/${vhost}/${user}`, patterns);
      return "The permissions were saved.";
    },
  });

/** @param {{ name: string }} props */
export function User({ name }) {
  const target = path`users/${name}`;
  /** @type {import("../live.js").Live<[Record, Permission[]]>} */
  const live = useLive(target, () => Promise.all([get(target), get(`${target}/permissions`)]));
  const remove = () =>
    askToDelete({
      kind: "user",
      name,
      target,
      effect: "Its permissions go with it.",
      back: link("users"),
    });
  /** @param {Permission} it */
  const revoke = ({ vhost }) =>
    askToDelete({
      kind: "permission",
      name: `${name} in ${vhost}`,
      target: path`permissions/${vhost}/${name}`,
      effect: "The user loses access to this virtual host.",
    });
  /** @type {Column<Permission>[]} */
  const columns = [
    { label: "Virtual host", cell: (it) => printable(it.vhost) },
    ...RIGHTS.map(([right, label]) => ({
      label,
      cell: (/** @type {Permission} */ it) =>
        it[right] ? html`<code>${it[right]}</code>` : faint("nothing"),
    })),
    {
      label: "",
      isNumber: true,
      cell: (it) => html`
        <${Button} look="plain" onClick=${() => askToGrant(name, it)}>Edit<//>
        <${Button} look="plain" icon="trash" label="Delete permission" onClick=${() => revoke(it)} />`,
    },
  ];
  const grant = html`<${Button} icon="plus" onClick=${() => askToGrant(name)}>Set permissions<//>`;
  return loaded(
    live,
    ([user, permissions]) => html`
    <${Heading} title=${name} parent="Users" about=${tags(user)}>
      <${Button} onClick=${() => askToEdit(user)}>Edit<//>
      <${Button} look="risky" icon="trash" onClick=${remove}>Delete<//>
    <//>
    <${Card} title="Permissions" aside=${grant}>
      ${
        permissions.length
          ? table(columns, permissions)
          : html`<${Empty} icon="users" title="No permissions">This user cannot open any virtual host yet.<//>`
      }
    <//>`,
  );
}
