// Forms and their fields. The fields keep their own text, so a refresh never disturbs typing.

import { useId, useRef, useState } from "preact/hooks";
import { printable } from "../format.js";
import { html } from "../html.js";
import { parseTable } from "../json.js";
import { Notice } from "./basics.js";

/** @import { Content } from "../html.js" */
/** @typedef {Record<string, string>} Values */

/**
 * Shows what `submit` throws, and takes no second submission meanwhile.
 * @param {{ submit: (values: Values) => unknown, buttons: Content, children: Content }} props
 */
export function Form({ submit, buttons, children, ...rest }) {
  const [{ isBusy, fault }, setState] = useState({ isBusy: false, fault: "" });
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  async function onSubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const values = Object.fromEntries(new FormData(event.currentTarget, event.submitter));
    setState({ isBusy: true, fault: "" });
    try {
      await submit(/** @type {Values} */ (values));
      setState({ isBusy: false, fault: "" });
    } catch (error) {
      setState({ isBusy: false, fault: /** @type {Error} */ (error).message });
    }
  }
  return html`
    <form onSubmit=${onSubmit} aria-busy=${isBusy} ...${rest}>
      ${children}
      ${fault && html`<${Notice}>${fault}<//>`}
      <div class="actions">${buttons}</div>
    </form>`;
}

/**
 * A line of text; with `rows`, several; with `options`, a choice of values or of [value, label].
 * @param {{ label: string, value?: string, hint?: Content, rows?: number,
 *   options?: (string | string[])[] }} props
 */
export function Field({ label, value, hint, options, ...rest }) {
  const id = useId();
  const choices = options?.map((it) => {
    const [choice, text = printable(choice)] = [it].flat();
    return html`<option value=${choice} defaultSelected=${choice === value}>${text}</option>`;
  });
  const control = choices
    ? html`<select id=${id} ...${rest}>${choices}</select>`
    : html`<${rest.rows ? "textarea" : "input"} id=${id} defaultValue=${value ?? ""}
        autocomplete="off" autocapitalize="off" spellcheck=${false} ...${rest} />`;
  return html`
    <div class="field">
      <label for=${id}>${label}</label>${control}${hint && html`<small>${hint}</small>`}
    </div>`;
}

/** @param {{ label: string, name: string, checked?: boolean }} props */
export const Check = ({ label, name, checked }) => html`
  <label class="check"><input type="checkbox" name=${name} defaultChecked=${checked} />${label}</label>`;

/**
 * A table as JSON, with a button for each of the usual keys.
 * @param {{ label: string, name: string, value?: string, usual: Record<string, unknown> }} props
 */
export function TableField({ usual, ...rest }) {
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  /** @param {string} key */
  function add(key) {
    const area = /** @type {HTMLTextAreaElement} */ (box.current?.querySelector("textarea"));
    try {
      area.value = JSON.stringify({ [key]: usual[key], ...parseTable("", area.value) }, null, 2);
    } catch {
      // What is half typed stays as it is. Submitting it will say what is wrong.
    }
    area.focus();
  }
  const hint = Object.keys(usual).map(
    (key) => html`<button type="button" class="chip" onClick=${() => add(key)}>+ ${key}</button>`,
  );
  return html`<div ref=${box}><${Field} rows=${4} placeholder="{}" hint=${hint} ...${rest} /></div>`;
}
