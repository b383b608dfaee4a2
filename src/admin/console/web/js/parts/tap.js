// A live sample of the messages that pass a queue or an exchange.

import { useRef, useState } from "preact/hooks";
import { call, find } from "../api.js";
import { html } from "../html.js";
import { useLive } from "../live.js";
import { Button, Card, Empty, faint, loaded, Notice } from "./basics.js";
import { MessageLabels, MessageRow } from "./message.js";

/** @import { Message } from "../records.js" */

const TERMS = { rate: 10, truncate: 4096 };
const KEPT = 100;
const READ_MS = 200;

class Sample {
  /** @type {{ number: number, message: Message }[]} The newest first. */
  rows = [];
  /** Whether the tap has ended by itself, as it does while the page is hidden. */
  hasLapsed = false;
  /** @type {number | undefined} */
  #id;

  /** @param {string} source */
  async read(source) {
    /** @type {{ items: Message[] } | null} */
    const answer = this.#id === undefined ? null : await find(`${source}/tap/${this.#id}`);
    if (!answer) {
      this.hasLapsed ||= this.#id !== undefined;
      this.#id = (await call("POST", `${source}/tap`, TERMS)).id;
    }
    for (const message of answer?.items ?? []) {
      this.rows.unshift({ number: (this.rows[0]?.number ?? 0) + 1, message });
    }
    this.rows.splice(KEPT);
    return this;
  }

  /** The broker ends a tap that nobody reads. */
  leave() {
    this.#id = undefined;
  }
}

/** @param {{ source: string, vhost: string }} props */
export function Tap({ source, vhost }) {
  const sample = useRef(new Sample()).current;
  const [isOn, setOn] = useState(true);
  const live = useLive(
    source,
    async () => (isOn ? sample.read(source) : sample),
    isOn ? READ_MS : 0,
  );
  function toggle() {
    sample.leave();
    setOn(!isOn);
  }
  const aside = html`
    <div class="actions">
      ${faint(`Up to ${TERMS.rate} a second. Nothing is consumed.`)}
      <${Button} icon=${isOn ? "pause" : "play"} onClick=${toggle}>${isOn ? "Pause" : "Resume"}<//>
    </div>`;
  /** @param {Sample} it */
  const show = ({ rows, hasLapsed }) => html`
    ${hasLapsed && html`<${Notice} tone="warn">The tap was interrupted, and has missed what passed meanwhile.<//>`}
    ${
      rows.length
        ? html`
          <div class="messages">
            <${MessageLabels} time="Time" />
            ${rows.map((it) => html`<${MessageRow} key=${it.number} message=${it.message} position=${it.number} vhost=${vhost} />`)}
          </div>`
        : html`<${Empty} icon="radio" title=${isOn ? "Listening" : "Paused"}>Messages appear here as they pass.<//>`
    }`;
  return html`<${Card} title="Live tap" aside=${aside}>${loaded(live, show)}<//>`;
}
