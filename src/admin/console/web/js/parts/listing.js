// Tables, and lists that the broker searches, sorts and pages.

import { useEffect, useState } from "preact/hooks";
import { get, path, withQuery } from "../api.js";
import { count } from "../format.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { replaceQuery, route } from "../route.js";
import { Button, Empty, Icon, loaded } from "./basics.js";
import { VhostPicker } from "./vhosts.js";

/** @import { Content } from "../html.js" */

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 150;

/**
 * @template T
 * @typedef {{ label: string, cell: (row: T) => Content, sort?: string, isNumber?: boolean }} Column
 */

/** @param {{ column: Column<never>, sorts?: boolean }} props */
function Head({ column: { label, sort, isNumber }, sorts }) {
  const { query } = route.value;
  const isSorted = sorts && sort && query.sort === sort;
  // The largest figures are the interesting ones, so they come first.
  const reorder = () =>
    replaceQuery({ sort, reverse: isSorted ? !query.reverse : isNumber, page: 0 });
  return html`
    <th scope="col" class=${isNumber && "number"}
      aria-sort=${isSorted ? (query.reverse ? "descending" : "ascending") : undefined}>
      ${sorts && sort ? html`<button type="button" onClick=${reorder}>${label}</button>` : label}
    </th>`;
}

/** @type {<T>(columns: Column<T>[], rows: T[], sorts?: boolean) => Content} */
export const table = (columns, rows, sorts) => html`
  <div class="scrolls">
    <table>
      <thead><tr>${columns.map((it) => html`<${Head} column=${it} sorts=${sorts} />`)}</tr></thead>
      <tbody>
        ${rows.map(
          (row) => html`
            <tr>${columns.map((it) => html`<td class=${it.isNumber && "number"}>${it.cell(row)}</td>`)}</tr>`,
        )}
      </tbody>
    </table>
  </div>`;

/** @param {{ offset: number, shown: number, total: number, back: () => void, on: () => void }} props */
export const Pager = ({ offset, shown, total, back, on }) => html`
  <footer class="pager ${shown === total ? "whole" : ""}">
    <span>${count(offset + 1)}–${count(offset + shown)} of ${count(total)}</span>
    <${Button} icon="chevron-left" label="Previous page" disabled=${offset === 0} onClick=${back} />
    <${Button} icon="chevron-right" label="Next page" disabled=${offset + shown >= total} onClick=${on} />
  </footer>`;

/** @param {{ label: string }} props */
export function Search({ label }) {
  const asked = route.value.query.search ?? "";
  const [typed, setTyped] = useState(/** @type {string | null} */ (null));
  useEffect(() => {
    if (typed === null) return;
    const timer = setTimeout(() => {
      replaceQuery({ search: typed, page: 0 });
      setTyped((latest) => (latest === typed ? null : latest));
    }, TYPING_PAUSE_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  /** @param {{ currentTarget: HTMLInputElement }} event */
  const onInput = (event) => setTyped(event.currentTarget.value);
  return html`
    <label class="search">
      <${Icon} name="search" />
      <input type="search" aria-label=${label} placeholder=${label} data-keys="/" spellcheck=${false}
        value=${typed ?? asked} onInput=${onInput} />
      <kbd aria-hidden="true">/</kbd>
    </label>`;
}

/**
 * @template T
 * @param {object} props
 * @param {string} props.noun In the plural.
 * @param {string} props.source The list's path.
 * @param {string} [props.inVhost] Its path in one vhost, with `*` for the name.
 * @param {string} [props.searchIn] The fields to search, if not the name.
 * @param {Column<T>[]} props.columns
 * @param {string} props.icon
 * @param {Content} [props.action]
 * @param {Content} props.children What to say if there are none.
 */
export function Listing({ noun, source, inVhost, searchIn, columns, icon, action, children }) {
  const { vhost = "", search, sort, reverse, page } = route.value.query;
  /** @param {unknown} number */
  const target = (number) =>
    withQuery(vhost && inVhost ? inVhost.replace("*", path`${vhost}`) : source, {
      page: number,
      page_size: PAGE_SIZE,
      name: search,
      search_in: searchIn,
      sort,
      sort_reverse: !!reverse,
    });
  /** @type {import("../live.js").Live<import("../records.js").Page<T>>} */
  const live = useLive(target(page ?? 1), () =>
    // The list may have shrunk since the link was made.
    get(target(page ?? 1)).catch((error) =>
      page && error.status === 400 ? get(target(1)) : Promise.reject(error),
    ),
  );
  /** @param {string} name */
  const choose = (name) => replaceQuery({ vhost: name, page: 0 });
  return html`
    <section class="card" aria-label="List of ${noun}">
      <header>
        <${Search} label="Search ${noun}" />
        ${inVhost && html`<${VhostPicker} value=${vhost} offersAll choose=${choose} />`}
        ${action}
      </header>
      ${loaded(live, ({ items, page, filtered_count, total_count }) => {
        if (!total_count) return html`<${Empty} icon=${icon} title="No ${noun}">${children}<//>`;
        if (!items.length) {
          return html`
            <${Empty} icon="search" title="No ${noun} match">
              <${Button} onClick=${() => replaceQuery({ search: "" })}>Clear the search<//>
            <//>`;
        }
        return html`
          ${table(columns, items, true)}
          <${Pager} offset=${(page - 1) * PAGE_SIZE} shown=${items.length} total=${filtered_count}
            back=${() => replaceQuery({ page: page - 1 })} on=${() => replaceQuery({ page: page + 1 })} />`;
      })}
    </section>`;
}
