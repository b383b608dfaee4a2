// The ways to pick a virtual host.

import { vhosts } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { route } from "../route.js";
import { Field } from "./form.js";

/** The one in the address, or else the first. */
export const currentVhost = () => route.value.query.vhost ?? vhosts.value[0] ?? "/";

export const VhostField = ({ options = vhosts.value }) => html`
  <${Field} label="Virtual host" name="vhost" options=${options} value=${currentVhost()} required />`;

/**
 * Left out if there is nothing to choose from.
 * @param {{ value: string, offersAll?: boolean, choose: (vhost: string) => void }} props
 */
export function VhostPicker({ value, offersAll, choose }) {
  /** @param {{ currentTarget: HTMLSelectElement }} event */
  const onChange = (event) => choose(event.currentTarget.value);
  if (vhosts.value.length < 2) return null;
  return html`
    <select aria-label="Virtual host" value=${value} onChange=${onChange}>
      ${offersAll && html`<option value="">All virtual hosts</option>`}
      ${vhosts.value.map((it) => html`<option value=${it}>${printable(it)}</option>`)}
    </select>`;
}

/** @type {(sort?: string) => import("./listing.js").Column<any>[]} */
export const vhostColumn = (sort = "vhost") =>
  vhosts.value.length > 1
    ? [{ label: "Virtual host", sort, cell: (it) => printable(it.vhost ?? it.queue.vhost) }]
    : [];
