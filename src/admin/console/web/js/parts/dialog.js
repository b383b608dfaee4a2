// The dialog that asks before anything is changed, and the toast that says how it ended.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { call } from "../api.js";
import { clock, printable } from "../format.js";
import { html } from "../html.js";
import { REFRESH_MS, refresh, useLive } from "../live.js";
import { go } from "../route.js";
import { Store, useStore } from "../store.js";
import { Button, faint, Notice } from "./basics.js";
import { Form } from "./form.js";

/** @import { Content } from "../html.js" */

const TOAST_MS = 6000;

/**
 * What the change would do as things stand. Nothing can be submitted before that is shown.
 * @template T
 * @typedef {object} Preview
 * @property {() => Promise<T>} load
 * @property {(facts: T) => Content} show
 * @property {(facts: T) => string | false} [forbids] Gives the reason if it cannot be done.
 * @property {number} [everyMs]
 */

/**
 * The words for the toast, and with them perhaps an address to go to if the dialog is still open.
 * @typedef {string | [text: string, next?: string]} Ending
 */

/**
 * @template T
 * @typedef {object} Question
 * @property {string} title
 * @property {{ name: string, vhost?: string }} [subject]
 * @property {Preview<T>} [preview]
 * @property {Content} [body]
 * @property {string} verb
 * @property {boolean} [destroys]
 * @property {(values: import("./form.js").Values, facts: T) => Promise<Ending | void>} act
 */

const openDialog = new Store(/** @type {Question<any> | null} */ (null));
const toast = new Store({ text: "", tone: "good" });
const hideToast = () => toast.set({ text: "", tone: "good" });
addEventListener("hashchange", () => openDialog.set(null));

/** @type {<T>(question: Question<T>) => void} */
export const ask = (question) => openDialog.set(question);

/**
 * @template T
 * @param {object} it
 * @param {string} it.kind
 * @param {{ name: string, vhost?: string }} it.subject
 * @param {string} it.target
 * @param {Preview<T>} [it.preview]
 * @param {Content} [it.body]
 * @param {string} [it.back] Where to go afterwards.
 */
export const askToDelete = ({ kind, target, body, back, ...rest }) =>
  ask({
    ...rest,
    title: `Delete this ${kind}?`,
    body: html`${body}<p>This cannot be undone.</p>`,
    verb: `Delete ${kind}`,
    destroys: true,
    act: () => call("DELETE", target).then(() => [`The ${kind} was deleted.`, back]),
  });

/** @param {{ name: string, vhost?: string }} props */
const Subject = ({ name, vhost }) => html`
  <div>
    <p class="subject">${printable(name)}</p>
    ${vhost !== undefined && html`<small>in virtual host <b>${printable(vhost)}</b></small>`}
  </div>`;

/** @param {{ question: Question<any> }} props */
function Dialog({ question }) {
  const { title, subject, preview, body, verb, destroys, act } = question;
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const [stage, setStage] = useState(/** @type {"asking" | "sent" | "too late"} */ ("asking"));
  const everyMs = preview ? (preview.everyMs ?? REFRESH_MS) : 0;
  const { data, error, at, isOverdue } = useLive(title, async () => preview?.load(), everyMs);
  const isOpen = () => openDialog.value === question;
  const forget = () => isOpen() && openDialog.set(null);
  useLayoutEffect(() => {
    dialog.current?.showModal();
    return forget;
  }, []);
  function close() {
    // Closing it first gives the focus back to the button that opened it.
    dialog.current?.close();
    forget();
  }
  /** @param {Event} event */
  function cancel(event) {
    event.preventDefault();
    if (stage === "sent") setStage("too late");
    else close();
  }
  /** @param {import("./form.js").Values} values */
  async function submit(values) {
    setStage("sent");
    try {
      const [text = "", next] = [(await act(values, data)) ?? ""].flat();
      toast.set({ text, tone: "good" });
      if (next && isOpen()) go(next);
      close();
    } catch (error) {
      setStage("asking");
      if (isOpen()) throw error;
      toast.set({ text: `${verb}: ${/** @type {Error} */ (error).message}`, tone: "bad" });
      return;
    }
    refresh();
  }
  const isKnown = data !== undefined && !error;
  const obstacle = error?.message ?? (isKnown && preview?.forbids?.(data));
  const doubt =
    isOverdue &&
    at &&
    html`<${Notice} look="outdated">The broker does not answer. This is as of ${clock(at)}, and may have changed.<//>`;
  // Cancel comes first, so it has the focus in a dialog without fields.
  const buttons = html`
    <${Button} onClick=${cancel}>${stage === "too late" ? "Close" : "Cancel"}<//>
    <${Button} type="submit" look=${destroys ? "danger" : "primary"} disabled=${preview && (!isKnown || !!obstacle)}>${verb}<//>`;
  return html`
    <dialog ref=${dialog} onCancel=${cancel} onClose=${forget} aria-label=${title}>
      <h2>${title}</h2>
      <${Form} submit=${submit} buttons=${buttons}>
        ${subject && html`<${Subject} ...${subject} />`}
        ${preview && html`<div class="preview-of-change">${isKnown ? html`${doubt}${preview.show(data)}` : !error && faint("Finding out what this would do…")}</div>`}
        ${body}
        ${obstacle && stage === "asking" && html`<${Notice}>${obstacle}<//>`}
        ${stage === "too late" && html`<${Notice} tone="warn">It is too late to cancel: the request has been sent. You will be told how it ends.<//>`}
      <//>
    </dialog>`;
}

export function Overlays() {
  const [question, { text, tone }] = [useStore(openDialog), useStore(toast)];
  // A failure stays until it has been seen.
  useEffect(() => {
    const timer = setTimeout(() => text && tone === "good" && hideToast(), TOAST_MS);
    return () => clearTimeout(timer);
  }, [toast.value]);
  const dismiss = html` <${Button} look="plain" icon="x" label="Dismiss" onClick=${hideToast} />`;
  return html`
    ${question && html`<${Dialog} key=${question} question=${question} />`}
    <div class="note" aria-live="polite">${text && html`<${Notice} tone=${tone}>${text}${tone === "bad" && dismiss}<//>`}</div>`;
}
