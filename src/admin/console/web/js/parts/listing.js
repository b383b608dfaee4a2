// Tables, and lists that the broker searches, sorts and pages.

import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { get, path, withQuery } from "../api.js";
import { count } from "../format.js";
import { html } from "../html.js";
import { moveAmongRows } from "../keys.js";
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

/** @typedef {{ sort?: string, reverse?: unknown }} Order */

/** @param {{ column: Column<never>, order?: Order }} props */
function Head({ column: { label, sort, isNumber }, order }) {
  const isSorted = sort && order?.sort === sort;
  // The largest figures are the interesting ones, so they come first.
  const reorder = () =>
    replaceQuery({ sort, reverse: isSorted ? !order.reverse : isNumber, page: 0 });
  return html`
    <th scope="col" class=${isNumber && "number"}
      aria-sort=${isSorted ? (order.reverse ? "descending" : "ascending") : undefined}>
      ${order && sort ? html`<button type="button" onClick=${reorder}>${label}</button>` : label}
    </th>`;
}

/** @type {(row: any) => unknown[]} */
const vhostAndName = (row) => [row.vhost, row.name];

/**
 * A row keeps its element, and so the focus, wherever a refresh moves it.
 * @template T
 * @param {object} props
 * @param {Column<T>[]} props.columns
 * @param {T[]} props.rows
 * @param {(row: T) => unknown} [props.identity] What tells a row from the others.
 * @param {Order} [props.order] Given if the heads are to sort.
 */
function Table({ columns, rows, identity = vhostAndName, order }) {
  const focused = document.activeElement;
  // A browser takes the focus from an element that is moved.
  useLayoutEffect(() => {
    if (focused instanceof HTMLElement && document.activeElement === document.body) {
      focused.focus({ preventScroll: true });
    }
  });
  /** @type {(row: T) => (column: Column<T>) => Content} */
  const cell = (row) => (it) =>
    html`<td class=${it.isNumber && "number"} data-label=${it.label}>${it.cell(row)}</td>`;
  return html`
    <div class="scrolls">
      <table>
        <thead><tr>${columns.map((it) => html`<${Head} column=${it} order=${order} />`)}</tr></thead>
        <tbody>
          ${rows.map((row) => html`<tr key=${JSON.stringify(identity(row))}>${columns.map(cell(row))}</tr>`)}
        </tbody>
      </table>
    </div>`;
}

/** @type {<T>(columns: Column<T>[], rows: T[], identity?: (row: T) => unknown) => Content} */
export const table = (columns, rows, identity) =>
  html`<${Table} columns=${columns} rows=${rows} identity=${identity} />`;

/** @param {{ offset: number, shown: number, total: number, back: () => void, on: () => void }} props */
export function Pager({ offset, shown, total, back, on }) {
  /** @type {(turn: () => void) => (event: { currentTarget: HTMLElement }) => void} */
  const fromTop = (turn) => (event) => {
    event.currentTarget.closest(".card")?.scrollIntoView();
    turn();
  };
  return html`
    <footer class="pager ${shown === total ? "whole" : ""}">
      <span>${count(offset + 1)}–${count(offset + shown)} of ${count(total)}</span>
      <${Button} icon="chevron-left" label="Previous page" disabled=${offset === 0} onClick=${fromTop(back)} />
      <${Button} icon="chevron-right" label="Next page" disabled=${offset + shown >= total} onClick=${fromTop(on)} />
    </footer>`;
}

/** @param {{ label: string, enter?: () => void }} props `enter` goes on to the results. */
export function Search({ label, enter }) {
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
  /** @param {KeyboardEvent & { currentTarget: HTMLInputElement }} event */
  function onKeyDown(event) {
    if (!["Enter", "ArrowDown", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (typed !== null) replaceQuery({ search: typed, page: 0 });
    setTyped(null);
    event.currentTarget.closest("main")?.focus({ preventScroll: true });
    if (event.key !== "Escape") enter?.();
  }
  return html`
    <label class="search">
      <${Icon} name="search" />
      <input type="search" aria-label=${label} placeholder=${label} data-keys="/" spellcheck=${false}
        value=${typed ?? asked} onInput=${onInput} onKeyDown=${onKeyDown} />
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
 * @param {(row: T) => unknown} [props.identity]
 * @param {Order} [props.firstOrder] Until another is chosen.
 * @param {string} props.icon
 * @param {Content} [props.action]
 * @param {Content} props.children What to say if there are none.
 */
export function Listing(props) {
  const { noun, source, inVhost, searchIn, columns, identity, firstOrder, icon, action } = props;
  const { query } = route.value;
  const { vhost = "", search, page } = query;
  /** @type {Order} */
  const order = query.sort ? query : (firstOrder ?? {});
  /** @param {unknown} number */
  const target = (number) =>
    withQuery(vhost && inVhost ? inVhost.replace("*", path`${vhost}`) : source, {
      page: number,
      page_size: PAGE_SIZE,
      name: search,
      search_in: searchIn,
      sort: order.sort,
      sort_reverse: !!order.reverse,
    });
  /** @type {import("../live.js").Live<import("../records.js").Page<T>>} */
  const live = useLive(target(page ?? 1), () =>
    // The list may have shrunk since the link was made.
    get(target(page ?? 1)).catch((error) =>
      page && error.status === 400 ? get(target(1)) : Promise.reject(error),
    ),
  );
  const [awaitsRows, setAwaitsRows] = useState(false);
  useLayoutEffect(() => {
    if (!awaitsRows || live.key !== target(page ?? 1)) return;
    setAwaitsRows(false);
    moveAmongRows(1);
  });
  /** @param {string} name */
  const choose = (name) => replaceQuery({ vhost: name, page: 0 });
  return html`
    <section class="card" aria-label="List of ${noun}">
      <header>
        <${Search} label="Search ${noun}" enter=${() => setAwaitsRows(true)} />
        ${inVhost && html`<${VhostPicker} value=${vhost} offersAll choose=${choose} />`}
        ${action}
      </header>
      ${loaded(live, ({ items, page, filtered_count, total_count }) => {
        if (!total_count)
          return html`<${Empty} icon=${icon} title="No ${noun}">${props.children}<//>`;
        if (!items.length) {
          return html`
            <${Empty} icon="search" title="No ${noun} match">
              <${Button} onClick=${() => replaceQuery({ search: "" })}>Clear the search<//>
            <//>`;
        }
        return html`
          <${Table} columns=${columns} rows=${items} identity=${identity} order=${order} />
          <${Pager} offset=${(page - 1) * PAGE_SIZE} shown=${items.length} total=${filtered_count}
            back=${() => replaceQuery({ page: page - 1 })} on=${() => replaceQuery({ page: page + 1 })} />`;
      })}
    </section>`;
}
