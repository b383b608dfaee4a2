// Paging through the messages of a queue or a delayed exchange, without consuming them.

import { get, withQuery } from "../api.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { linkHere, replaceQuery, route } from "../route.js";
import { AsOf, Empty, loaded } from "./basics.js";
import { Pager } from "./listing.js";
import { MessageLabels, MessageRow } from "./message.js";

const PAGE_SIZE = 25;
const BODY_SHOWN_BYTES = 32 * 1024;
const STATES = { all: "All", ready: "Ready", unacked: "Unacked", delayed: "Delayed" };

/** @typedef {{ offset: number, total: number, items: import("../records.js").Message[] }} Browsed */

/** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
function jump(event) {
  event.preventDefault();
  replaceQuery({ offset: Number(new FormData(event.currentTarget).get("position")) - 1 });
}

/**
 * It loads only when asked to, so that a message does not move while it is being read.
 * @param {{ source: string, vhost: string }} props
 */
export function Browse({ source, vhost }) {
  const { state = "all", offset } = route.value.query;
  const query = { state, offset, count: PAGE_SIZE, truncate: BODY_SHOWN_BYTES, encoding: "base64" };
  const target = withQuery(`${source}/browse`, query);
  /** @type {import("../live.js").Live<Browsed>} */
  const live = useLive(target, () => get(target), 0);
  /** @param {Browsed} page */
  function show({ offset, total, items }) {
    if (!items.length) {
      return html`
        <${Empty} icon="inbox" title=${total ? "No messages this far back" : "No messages"}>
          ${total ? html`<a href=${linkHere({ offset: 0 })}>Go to the first</a>` : "Browsing shows what is waiting, without consuming it or changing its order."}
        <//>`;
    }
    return html`
      <div class="messages" key="${state} ${offset}">
        <${MessageLabels} time="Age" />
        ${items.map((it, at) => html`<${MessageRow} message=${it} position=${offset + at + 1} vhost=${vhost} at=${live.at} />`)}
      </div>
      <${Pager} offset=${offset} shown=${items.length} total=${total}
        back=${() => replaceQuery({ offset: Math.max(0, offset - PAGE_SIZE) })}
        on=${() => replaceQuery({ offset: offset + items.length })} />`;
  }
  return html`
    <section class="card" aria-label="Messages">
      <header>
        <nav class="segments" aria-label="State">
          ${Object.entries(STATES).map(
            ([id, label]) =>
              html`<a href=${linkHere({ state: id, offset: 0 })} aria-current=${id === state}>${label}</a>`,
          )}
        </nav>
        <form class="actions" onSubmit=${jump}>
          <input type="number" name="position" min="1" required aria-label="Go to position" placeholder="Go to position" />
          <${AsOf} live=${live} />
        </form>
      </header>
      ${loaded(live, show)}
    </section>`;
}
