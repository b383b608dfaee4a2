// The small pieces that every page is made of.

import { useEffect } from "preact/hooks";
import { clock, count, exchangeName, perSecond, printable } from "../format.js";
import { html } from "../html.js";
import { refresh, unanswered } from "../live.js";
import { link, linkBack, linkTo, linkToTab, route } from "../route.js";

/** @import { Content } from "../html.js" */
/** @import { Declared, Table } from "../records.js" */

/** @param {{ name: string }} props */
export const Icon = ({ name }) => html`
  <span class="icon" aria-hidden="true" style=${{ maskImage: `url(vendor/lucide-static/${name}.svg)` }} />`;

/** @param {{ icon?: string, look?: string, label?: string, children?: Content }} props */
export const Button = ({ icon, look = "", label, children, ...rest }) => html`
  <button type="button" class="button ${look}" aria-label=${label} title=${label} ...${rest}>
    ${icon && html`<${Icon} name=${icon} />`}${children}
  </button>`;

/** @type {(text: Content, tone?: string) => Content} */
export const badge = (text, tone = "") => html`<span class="badge ${tone}">${text}</span>`;

/** @type {(text: Content) => Content} */
export const faint = (text) => html`<span class="faint">${text}</span>`;

/** Zeros recede, so that a table shows at a glance where something is going on. */
export const figure = (value = 0) => (value ? count(value) : faint("0"));
/** @type {(value: number | undefined, show: (value: number) => Content) => Content} */
export const ifKnown = (value, show) => (value === undefined ? faint("–") : show(value));
export const rate = (value = 0) => (value ? perSecond(value) : faint("0/s"));

/** @type {(key: string) => Content} */
export const routingKey = (key) => (key ? html`<code>${printable(key)}</code>` : faint("(empty)"));

/** @type {(href: string, name: string) => Content} */
export const nameLink = (href, name) => html`<a class="name" href=${href}>${printable(name)}</a>`;

/** @type {(kind: string, vhost: string, name: string) => Content} */
export const entity = (kind, vhost, name) =>
  nameLink(linkTo(kind, { vhost, name }), kind === "queue" ? name : exchangeName(name));

/**
 * Values are written as JSON, so that `5` and `"5"` differ.
 * @param {Table} table
 */
export const pairs = (table) => html`
  <span class="pairs">
    ${Object.entries(table).map(
      ([name, value]) =>
        html`<code>${faint(`${printable(name)}: `)}${printable(JSON.stringify(value))}</code>`,
    )}
  </span>`;

/** The mark for each setting that makes a queue let messages go or hold them back, and its meaning. */
const MARKS = [
  ["TTL", "Messages expire after so many milliseconds", "message-ttl"],
  ["DLX", "Dead letters go to this exchange", "dead-letter-exchange"],
  ["limit", "Its length is limited", "max-length", "max-length-bytes"],
  ["expires", "It is deleted after so many milliseconds without use", "expires"],
  ["retry", "These messages wait before they are retried", "delayed-retry-type"],
];

/** @param {Declared} it */
const marks = (it) =>
  MARKS.map(([mark, meaning, ...keys]) => {
    const values = keys
      .flatMap((key) => [it.arguments[`x-${key}`], it.effective_policy_definition?.[key]])
      .filter((value) => value !== undefined && value !== "disabled");
    const title = printable(`${meaning}: ${JSON.stringify(values).slice(1, -1)}`);
    return values.length > 0 && html`<span class="badge" title=${title}>${mark}</span>`;
  });

/** @param {Declared} it */
export const features = (it) => html`
  <span class="pairs">
    ${badge(it.type)}
    ${!it.durable && badge("transient")}
    ${it.auto_delete && badge("auto-delete")}
    ${it.exclusive && badge("exclusive")}
    ${it.internal && badge("internal")}
    ${it.policy && badge(`policy: ${printable(it.policy)}`, "info")}
    ${it.operator_policy && badge(`operator policy: ${printable(it.operator_policy)}`, "info")}
    ${marks(it)}
  </span>`;

/** @param {{ title: string, parent?: [label: string, base: string], about?: Content, children?: Content }} props */
export function Heading({ title, parent, about, children }) {
  useEffect(() => {
    document.title = `${title} · leveret`;
  }, [title]);
  return html`
    <header class="heading">
      <div>
        ${parent && html`<a class="parent" href=${linkBack(parent[1])}><${Icon} name="chevron-left" />${parent[0]}</a>`}
        <h1>${printable(title)}</h1>
        ${about && html`<div class="about">${about}</div>`}
      </div>
      <div class="actions">${children}</div>
    </header>`;
}

/** @param {{ title: string, aside?: Content, children: Content }} props */
export const Card = ({ title, aside, children }) => html`
  <section class="card" aria-label=${title}>
    <header><h2>${title}</h2>${aside}</header>
    ${children}
  </section>`;

/** @param {{ all: [label: string, value: Content, note?: Content][] }} props */
export const Stats = ({ all }) => html`
  <div class="stats">
    ${all.map(
      ([label, value, note]) => html`
        <div role="group" aria-label=${label}>
          <span>${label}</span><strong>${value}</strong>${note && html`<small>${note}</small>`}
        </div>`,
    )}
  </div>`;

/** @param {{ all: [label: string, value: Content][] }} props */
export const Facts = ({ all }) => html`
  <dl class="facts">${all.map(([label, value]) => html`<dt>${label}</dt><dd>${value}</dd>`)}</dl>`;

/** @param {{ icon: string, title: string, children?: Content }} props */
export const Empty = ({ icon, title, children }) => html`
  <div class="empty"><${Icon} name=${icon} /><h3>${title}</h3><p>${children}</p></div>`;

/** @param {{ tone?: string, look?: string, children: Content }} props */
export const Notice = ({ tone = "bad", look = "", children }) => html`
  <div class="notice ${tone} ${look}" role=${tone === "bad" ? "alert" : "status"}>
    <${Icon} name=${tone === "good" ? "check" : "triangle-alert"} /><div>${children}</div>
  </div>`;

/**
 * For what is loaded only when asked to.
 * @param {{ live: import("../live.js").Live<unknown> }} props
 */
export const AsOf = ({ live: { at } }) => html`
  ${at && html`<small>As of ${clock(at)}</small>`}
  <${Button} icon="refresh-cw" onClick=${refresh}>Refresh<//>`;

/** A view in a virtual host that is gone or forbidden has nothing else to offer. */
function wayOut() {
  const { parts, query } = route.value;
  if (query.vhost === undefined && parts.length === 1) return null;
  return html`<br /><a href=${link(parts[0])}>Go to all that you can see</a>`;
}

/**
 * Shows what has been loaded, or else why there is nothing to show.
 * @template T
 * @param {import("../live.js").Live<T>} live
 * @param {(data: T) => Content} show
 */
export function loaded({ data, error }, show) {
  if (error?.status === 404) {
    return html`<${Empty} icon="search" title="Not found">It does not exist, or has been deleted.${wayOut()}<//>`;
  }
  if (data !== undefined) {
    const isToldByShell = error?.status === 0 && unanswered.value.size > 0;
    const stale =
      error &&
      !isToldByShell &&
      html`<${Notice} look="outdated">Not up to date: ${error.message}<//>`;
    return html`${stale}${show(data)}`;
  }
  if (!error) return html`<div class="empty loading" role="status">Loading…</div>`;
  return html`
    <div role="alert">
      <${Empty} icon="triangle-alert" title=${error.status === 401 ? "Not allowed" : "This could not be loaded"}>
        ${error.message}${wayOut()}<br /><${Button} onClick=${refresh}>Try again<//>
      <//>
    </div>`;
}

/** @param {{ all: Record<string, (() => Content) | false> }} props A tab that is false is left out. */
export function Tabs({ all }) {
  const tabs = Object.entries(all).flatMap(([label, show], at) => {
    const id = at ? label.toLowerCase().replaceAll(" ", "-") : undefined;
    return show ? [{ id, label, show }] : [];
  });
  const current = tabs.find((it) => it.id === route.value.query.tab) ?? tabs[0];
  return html`
    <nav class="tabs" aria-label="Views">
      ${tabs.map(
        (it) => html`
          <a href=${linkToTab(it.id)} aria-current=${it === current && "page"}>${it.label}</a>`,
      )}
    </nav>
    <div class="stack" key=${current.label}>${current.show()}</div>`;
}
