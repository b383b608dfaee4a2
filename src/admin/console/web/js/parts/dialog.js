// The dialog that asks before anything is changed, and the toast that says it was done.

import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import { call } from "../api.js";
import { printable } from "../format.js";
import { html } from "../html.js";
import { refresh } from "../live.js";
import { go } from "../route.js";
import { Store, useStore } from "../store.js";
import { Button, Notice } from "./basics.js";
import { Form } from "./form.js";

const TOAST_MS = 6000;

/**
 * @typedef {object} DialogProps
 * @property {string} title
 * @property {import("../html.js").Content} body
 * @property {string} verb
 * @property {boolean} [destroys]
 * @property {(values: import("./form.js").Values) => Promise<string | undefined>} act
 *   Gives the words for the toast.
 */

const openDialog = new Store(/** @type {DialogProps | null} */ (null));
const toast = new Store({ text: "" });
addEventListener("hashchange", () => openDialog.set(null));

/** @param {DialogProps} it */
export const ask = (it) => openDialog.set(it);

/** @param {{ kind: string, name: string, target: string, effect: string, back?: string }} it */
export const askToDelete = ({ kind, name, target, effect, back }) =>
  ask({
    title: `Delete this ${kind}?`,
    body: html`<p class="subject">${printable(name)}</p><p>${effect} This cannot be undone.</p>`,
    verb: `Delete ${kind}`,
    destroys: true,
    async act() {
      await call("DELETE", target);
      if (back) go(back);
      return `The ${kind} was deleted.`;
    },
  });

/** @param {DialogProps} props */
function Dialog({ title, body, verb, destroys, act }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => {
    dialog.current?.showModal();
    return () => openDialog.set(null);
  }, []);
  function close() {
    // Closing it first gives the focus back to the button that opened it.
    dialog.current?.close();
    openDialog.set(null);
  }
  /** @param {import("./form.js").Values} values */
  async function submit(values) {
    toast.set({ text: (await act(values)) ?? "" });
    close();
    refresh();
  }
  // Cancel comes first, so it has the focus in a dialog without fields.
  const buttons = html`
    <${Button} onClick=${close}>Cancel<//>
    <${Button} type="submit" look=${destroys ? "danger" : "primary"}>${verb}<//>`;
  return html`
    <dialog ref=${dialog} onCancel=${close} aria-label=${title}>
      <h2>${title}</h2>
      <${Form} submit=${submit} buttons=${buttons}>${body}<//>
    </dialog>`;
}

export function Overlays() {
  const [dialog, message] = [useStore(openDialog), useStore(toast)];
  useEffect(() => {
    const timer = setTimeout(() => message.text && toast.set({ text: "" }), TOAST_MS);
    return () => clearTimeout(timer);
  }, [message]);
  return html`
    ${dialog && html`<${Dialog} ...${dialog} />`}
    <div class="note" aria-live="polite">${message.text && html`<${Notice} tone="good">${message.text}<//>`}</div>`;
}
