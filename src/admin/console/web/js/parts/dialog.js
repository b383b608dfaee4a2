// The dialog that asks before anything is changed, and the note that says it was done.

import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import { call } from "../api.js";
import { visible } from "../format.js";
import { refresh } from "../live.js";
import { go } from "../route.js";
import { Store, useStore } from "../store.js";
import { html } from "../view.js";
import { Button, Notice } from "./basics.js";
import { Form } from "./form.js";

const NOTE_MS = 6000;

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {import("../view.js").Content} body
 * @property {string} verb
 * @property {boolean} [destroys]
 * @property {(values: import("./form.js").Values) => Promise<string | undefined>} act
 *   Gives the words for the note.
 */

const question = new Store(/** @type {Question | null} */ (null));
const note = new Store({ text: "" });
addEventListener("hashchange", () => question.set(null));

/** @param {Question} it */
export const ask = (it) => question.set(it);

/** @param {{ kind: string, name: string, target: string, effect: string, back?: string }} it */
export const askToDelete = ({ kind, name, target, effect, back }) =>
  ask({
    title: `Delete this ${kind}?`,
    body: html`<p class="subject">${visible(name)}</p><p>${effect} This cannot be undone.</p>`,
    verb: `Delete ${kind}`,
    destroys: true,
    async act() {
      await call("DELETE", target);
      if (back) go(back);
      return `The ${kind} was deleted.`;
    },
  });

/** @param {Question} props */
function Dialog({ title, body, verb, destroys, act }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => {
    dialog.current?.showModal();
    return () => question.set(null);
  }, []);
  function close() {
    // Closing it first gives the focus back to the button that opened it.
    dialog.current?.close();
    question.set(null);
  }
  /** @param {import("./form.js").Values} values */
  async function submit(values) {
    note.set({ text: (await act(values)) ?? "" });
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
  const [asked, said] = [useStore(question), useStore(note)];
  useEffect(() => {
    const timer = setTimeout(() => said.text && note.set({ text: "" }), NOTE_MS);
    return () => clearTimeout(timer);
  }, [said]);
  return html`
    ${asked && html`<${Dialog} ...${asked} />`}
    <div class="note" aria-live="polite">${said.text && html`<${Notice} tone="good">${said.text}<//>`}</div>`;
}
