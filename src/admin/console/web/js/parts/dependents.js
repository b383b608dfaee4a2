// What a deletion takes with it, and what it leaves pointing at nothing.

import { count, plural, printable } from "../format.js";
import { html } from "../html.js";
import { Notice } from "./basics.js";

/** @import { Dependents, SomeNames } from "../records.js" */

/** @param {SomeNames} some */
export const someNames = ({ count: total, names }) =>
  names.map(printable).join(", ") +
  (total > names.length ? ` and ${count(total - names.length)} more` : "");

/** @type {(some: SomeNames, noun: string, words: (counted: string) => string) => unknown} */
const warning = (some, noun, words) =>
  some.count > 0 &&
  html`<${Notice} tone="warn"><b>${words(plural(some.count, noun))}:</b> ${someNames(some)}.<//>`;

/** @param {Dependents} it */
export const dependents = (it) => html`
  ${warning(it.auto_deleted_exchanges, "auto-delete exchange", (counted) => `This also deletes ${counted}, for want of a binding`)}
  ${warning(it.dead_letter_sources, "queue", (counted) => `The dead letters of ${counted} go this way, and may then be lost`)}
  ${warning(it.alternate_of, "exchange", (counted) => `This takes away the alternate of ${counted}`)}`;
