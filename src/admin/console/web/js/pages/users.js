// The list of users, and one user with its permissions and limits.

import { create, currentUser, firstPage, get, keepingAdministrator, path, update } from "../api.js";
import { checkName } from "../checks.js";
import { plural, printable } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, badge, faint, Heading, loaded, Notice, nameLink } from "../parts/basics.js";
import { ask, askToDelete } from "../parts/dialog.js";
import { Check, Field } from "../parts/form.js";
import { Limits } from "../parts/limits.js";
import { Listing } from "../parts/listing.js";
import { Permissions } from "../parts/permissions.js";
import { link, linkBack } from "../route.js";

/** @import { Page, User as Record } from "../records.js" */
/** @import { Column } from "../parts/listing.js" */

const TAGS = new Map([
  ["management", "the console, for its own virtual hosts"],
  ["policymaker", "that, and their policies"],
  ["monitoring", "the console, and seeing everything"],
  ["administrator", "everything"],
  ["impersonator", "publishing with another's user_id"],
]);

/** @param {Record} user */
const tags = (user) =>
  user.tags.length
    ? html`<span class="pairs">${user.tags.map((it) => badge(printable(it)))}</span>`
    : faint("no tags: AMQP only");

/** @type {(name: string | undefined, text: string) => import("../html.js").Content} */
const ifOwn = (name, text) =>
  name === currentUser.value?.name && html`<${Notice} tone="warn">This is you. ${text}<//>`;

/** @param {Record} [user] A new one if there is none. */
function askToEdit(user) {
  const offered = [...new Set([...TAGS.keys(), ...(user?.tags ?? [])])];
  /** @param {string} tag */
  const check = (tag) => html`
    <${Check} name="tag ${tag}" checked=${user?.tags.includes(tag)}
      label=${html`<span>${printable(tag)} ${faint(TAGS.get(tag))}</span>`} />`;
  ask({
    title: user ? "Edit user" : "New user",
    subject: user,
    verb: user ? "Save" : "Create user",
    body: html`
      ${!user && html`<${Field} label="Name" name="name" required />`}
      <${Field} label="Password" name="password" type="password" autocomplete="new-password"
        required=${!user} placeholder=${user && "Unchanged"} />
      <fieldset><legend>Tags</legend>${offered.map(check)}</fieldset>
      ${ifOwn(user?.name, "A new password logs you out, and without “administrator” you cannot come back here.")}`,
    async act({ name = user?.name ?? "", password, ...checked }) {
      const request = {
        password: password || undefined,
        tags: offered.filter((it) => checked[`tag ${it}`]),
      };
      const target = path`users/${name}`;
      if (user) await update(keepingAdministrator(target), request);
      else {
        checkName(name);
        if (name.includes(":")) throw new Error("A name with a colon cannot log in over HTTP.");
        await create(target, request);
      }
      return ["The user was saved.", link(target)];
    },
  });
}

/** @param {string} name */
const askToRemove = (name) =>
  askToDelete({
    kind: "user",
    subject: { name },
    target: keepingAdministrator(path`users/${name}`),
    preview: {
      /** @type {() => Promise<[Page<unknown>, Page<unknown>, Record[]]>} */
      load: () =>
        Promise.all([
          firstPage(path`connections/username/${name}`, 1),
          firstPage(path`users/${name}/permissions`, 1),
          get("users?columns=name,tags"),
        ]),
      show: ([connections, permissions]) => html`
        <p>This closes ${plural(connections.total_count, "connection")}, and takes away its permissions in
          ${" "}${plural(permissions.total_count, "virtual host")}.</p>`,
      forbids: ([, , users]) =>
        !users.some((it) => it.name !== name && it.tags.includes("administrator")) &&
        "This is the last administrator. Make another user one first.",
    },
    body: ifOwn(name, "You will be logged out."),
    back: linkBack("users"),
  });

/** @type {Column<Record>[]} */
const COLUMNS = [
  { label: "Name", sort: "name", cell: (it) => nameLink(link(path`users/${it.name}`), it.name) },
  { label: "Tags", cell: tags },
];

export const Users = () => html`
  <${Heading} title="Users"><${Button} look="primary" icon="plus" onClick=${() => askToEdit()}>New user<//><//>
  <${Listing} noun="users" icon="users" source="users" columns=${COLUMNS} />`;

/** @param {{ name: string }} props */
export function User({ name }) {
  /** @type {import("../live.js").Live<Record>} */
  const live = useLive(name, () => get(path`users/${name}`));
  return loaded(
    live,
    (user) => html`
    <${Heading} title=${name} parent=${["Users", "users"]} about=${tags(user)}>
      <${Button} onClick=${() => askToEdit(user)}>Edit user<//>
      <${Button} look="risky" icon="trash" onClick=${() => askToRemove(name)}>Delete user…<//>
    <//>
    <${Permissions} user=${name} />
    <${Limits} name=${name} target=${path`user-limits/${name}`} names=${["max-connections", "max-channels"]} limits=${user.limits} />`,
  );
}
