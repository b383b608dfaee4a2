// How a client is named, and its rates.

import { path } from "../api.js";
import { bytes, rateOf } from "../format.js";
import { link } from "../route.js";
import { faint, nameLink, rate } from "./basics.js";

/** @import { Content } from "../html.js" */
/** @import { Channel, Connection } from "../records.js" */

/** A client's rates cover the time since it was last listed, which may have been long ago. */
const CURRENT_SPAN_MAX_MS = 12_000;

/** @type {(it: { rates_span_ms?: number }, shown: Content) => Content} */
const ifCurrent = ({ rates_span_ms = Infinity }, shown) =>
  rates_span_ms <= CURRENT_SPAN_MAX_MS ? shown : faint("measuring…");

/** @type {(it: Connection, direction: "recv" | "send") => Content} */
export function traffic(it, direction) {
  const perSecond = it[`${direction}_oct_details`]?.rate;
  return ifCurrent(it, perSecond ? `${bytes(perSecond)}/s` : faint("0 B/s"));
}

/** @type {(label: string, name: string) => import("./listing.js").Column<Channel>} */
export const channelRateColumn = (label, name) => ({
  label,
  sort: `message_stats.${name}_details.rate`,
  isNumber: true,
  cell: (it) => ifCurrent(it, rate(rateOf(it.message_stats, name))),
});

/** @type {(it: { user_provided_name?: unknown }, connection: string) => string} */
export const clientName = ({ user_provided_name: name }, connection) =>
  (typeof name === "string" && name) || connection;

/** @type {(it: { user_provided_name?: unknown }, connection: string) => Content} */
export const clientLink = (it, connection) =>
  nameLink(link(path`connections/${connection}`), clientName(it, connection));
