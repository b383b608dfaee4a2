// The frame around every page: navigation, the user, and whether the broker answers.

import { useLayoutEffect, useRef } from "preact/hooks";
import { currentUser, get, hasTag, logOut, vhosts } from "../api.js";
import { clock, compact, printable } from "../format.js";
import { html } from "../html.js";
import { onKey } from "../keys.js";
import { unanswered, useLive } from "../live.js";
import { linkBack, route } from "../route.js";
import { Store, useStore } from "../store.js";
import { switchTheme } from "../theme.js";
import { Button, Icon, loaded, Notice } from "./basics.js";
import { Overlays } from "./dialog.js";

/** @import { Overview } from "../records.js" */

const SECTIONS = [
  { label: "Overview", base: "", icon: "gauge", key: "o" },
  { label: "Queues", base: "queues", icon: "layers", key: "q" },
  { label: "Exchanges", base: "exchanges", icon: "split", key: "e" },
  { label: "Topology", base: "topology", icon: "network", key: "t" },
  { label: "Connections", base: "connections", icon: "plug", key: "c" },
  { label: "Consumers", base: "consumers", icon: "inbox", key: "s" },
  { label: "Publishers", base: "publishers", icon: "send", key: "b" },
  { label: "Policies", base: "policies", icon: "scroll-text", key: "p" },
  { label: "Virtual hosts", base: "vhosts", icon: "boxes", key: "v" },
  { label: "Users", base: "users", icon: "users", key: "u", needs: "administrator" },
  {
    label: "Definitions",
    base: "definitions",
    icon: "file-braces",
    key: "d",
    needs: "administrator",
  },
  { label: "Cluster", base: "cluster", icon: "server", key: "n", needs: "monitoring" },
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

/** A check that fails says why: a full disk or index, or a damaged queue. */
const loadAlarm = () =>
  get("health/checks/alarms").then(
    () => "",
    (error) => (error.status === 503 ? error.message : Promise.reject(error)),
  );

/** Says once for the whole page that the broker is silent. All that follows it is greyed. */
function Silence() {
  const loads = [...useStore(unanswered).values()];
  if (!loads.length) return null;
  const times = loads.filter((it) => it !== undefined);
  const since = times.length ? ` Its last figures are from ${clock(Math.max(...times))}.` : "";
  return html`
    <${Notice} look="outdated">The broker does not answer, so this page is out of date.${since} Trying again…<//>`;
}

export const Brand = () => html`<span class="brand"><${Icon} name="rabbit" />leveret</span>`;

/** @param {{ children: import("../html.js").Content }} props */
export function Shell({ children }) {
  const identity = useLive("identity", loadIdentity, IDENTITY_MS);
  const live = useLive("overview", () => get("overview"));
  const alarm = useLive("alarm", loadAlarm);
  const main = useRef(/** @type {HTMLElement | null} */ (null));
  const { base, parts } = route.value;
  useLayoutEffect(() => liveOverview.set(live), [live]);
  useLayoutEffect(() => {
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);
  useLayoutEffect(() => {
    main.current?.focus();
    scrollTo(0, 0);
    document.querySelector("aside [aria-current=page]")?.scrollIntoView({ block: "nearest" });
  }, [base]);
  const sections = SECTIONS.filter((it) => !it.needs || hasTag(it.needs)).map((it) => {
    const total = live.data?.object_totals[it.base];
    return html`
      <a href=${linkBack(it.base)} aria-current=${it.base === parts[0] && "page"}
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
        <${Silence} />
        ${alarm.data && html`<${Notice}>${printable(alarm.data)}<//>`}
        ${loaded(identity, () => children)}
      </main>
      <${Overlays} />
    </div>`;
}
