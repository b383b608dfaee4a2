// The frame around every page: navigation, the user, and whether the broker answers.

import { useLayoutEffect, useRef } from "preact/hooks";
import { currentUser, get, hasTag, logOut } from "../api.js";
import { compact, printable } from "../format.js";
import { html } from "../html.js";
import { onKey } from "../keys.js";
import { useLive } from "../live.js";
import { link, route } from "../route.js";
import { Store } from "../store.js";
import { switchTheme } from "../theme.js";
import { Button, Icon, loaded, Notice } from "./basics.js";
import { Overlays } from "./dialog.js";
import { vhosts } from "./vhosts.js";

/** @import { Overview } from "../records.js" */

const SECTIONS = [
  { label: "Overview", base: "", icon: "gauge", key: "o" },
  { label: "Queues", base: "queues", icon: "layers", key: "q" },
  { label: "Exchanges", base: "exchanges", icon: "split", key: "e" },
  { label: "Topology", base: "topology", icon: "network", key: "t" },
  { label: "Connections", base: "connections", icon: "plug", key: "c" },
  { label: "Consumers", base: "consumers", icon: "inbox", key: "s" },
  { label: "Policies", base: "policies", icon: "scroll-text", key: "p" },
  { label: "Users", base: "users", icon: "users", key: "u", needs: "administrator" },
];
const IDENTITY_MS = 30_000;

/** Kept up on every page, for the totals beside the sections. */
export const liveOverview = new Store(/** @type {import("../live.js").Live<Overview>} */ ({}));

async function loadIdentity() {
  const [user, all] = await Promise.all([get("whoami"), get("vhosts?columns=name")]);
  currentUser.set(user);
  vhosts.set(all.map((/** @type {{ name: string }} */ it) => it.name));
  return user;
}

export const Brand = () => html`<span class="brand"><${Icon} name="rabbit" />leveret</span>`;

/** @param {{ children: import("../html.js").Content }} props */
export function Shell({ children }) {
  const identity = useLive("identity", loadIdentity, IDENTITY_MS);
  const live = useLive("overview", () => get("overview"));
  const main = useRef(/** @type {HTMLElement | null} */ (null));
  const { base, parts, query } = route.value;
  useLayoutEffect(() => liveOverview.set(live), [live]);
  useLayoutEffect(() => {
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);
  useLayoutEffect(() => {
    main.current?.focus();
    scrollTo(0, 0);
  }, [base]);
  const sections = SECTIONS.filter((it) => !it.needs || hasTag(it.needs)).map((it) => {
    const total = live.data?.object_totals[it.base];
    return html`
      <a href=${link(it.base, { vhost: query.vhost })} aria-current=${it.base === parts[0] && "page"}
        data-keys="g ${it.key}" title="Shortcut: g, then ${it.key}">
        <${Icon} name=${it.icon} />${it.label}
        ${total !== undefined && html`<small aria-hidden="true">${compact(total)}</small>`}
      </a>`;
  });
  return html`
    <div class="shell">
      <aside>
        <${Brand} />
        <nav aria-label="Sections">${sections}</nav>
        <footer>
          <span class="name">${printable(identity.data?.name ?? "")}</span>
          <${Button} look="plain" icon="sun-moon" label="Switch between light and dark" onClick=${switchTheme} />
          <${Button} look="plain" icon="log-out" label="Log out" onClick=${logOut} />
        </footer>
      </aside>
      <main class="stack" tabindex="-1" ref=${main}>
        ${live.error?.status === 0 && html`<${Notice}>The broker does not answer, so this page is out of date. Trying again…<//>`}
        ${loaded(identity, () => children)}
      </main>
      <${Overlays} />
    </div>`;
}
