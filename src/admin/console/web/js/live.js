// Loading what a page shows, keeping it fresh, and knowing when it is not.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Store, useStore } from "./store.js";

export const REFRESH_MS = 2000;
/** A slow answer lengthens the pause, so that an open tab does not keep the broker busy. */
const PAUSE_PER_WORK = 5;
/** But only to this many times its length, or figures would stay old long after a standstill. */
const PAUSE_GROWTH_MAX = 3;
/** An answer that takes longer is overdue. A cluster may wait 3 seconds for a silent node. */
const OVERDUE_MS = 5000;

const generation = new Store(0);

/** Loads everything that is shown again, now. */
export const refresh = () => generation.set(generation.value + 1);

/** The loads that the broker does not answer, each with the time of its last answer if it had one. */
export const unanswered = new Store(/** @type {Map<object, number | undefined>} */ (new Map()));

/**
 * @template T
 * @typedef {object} Live
 * @property {T} [data]
 * @property {number} [at] When that came.
 * @property {string} [key] What it answers. It is the last key until the next has an answer.
 * @property {Error & { status?: number }} [error]
 * @property {boolean} [isOverdue] Whether the next answer should have come by now.
 */

/**
 * Loads whenever `key` changes, and then again and again while the tab can be seen. The last
 * answer stays until the next one comes, and outlasts a failure to refresh it.
 * @template T
 * @param {string} key
 * @param {() => Promise<T>} load
 * @param {number} everyMs Zero loads once.
 * @returns {Live<T>}
 */
export function useLive(key, load, everyMs = REFRESH_MS) {
  const [state, setState] = useState(/** @type {Live<T>} */ ({}));
  const answeredAt = useRef(/** @type {number | undefined} */ (undefined));
  const wanted = useStore(generation);
  const noteSilence = () => unanswered.set(unanswered.value.set(answeredAt, answeredAt.current));
  const endSilence = () => unanswered.value.delete(answeredAt) && unanswered.set(unanswered.value);
  useLayoutEffect(() => endSilence, []);
  useLayoutEffect(() => {
    let [isWanted, timer] = [true, 0];
    const whenSeen = () => requestAnimationFrame(() => isWanted && step());
    function noteOverdue() {
      noteSilence();
      setState((old) => ({ ...old, isOverdue: true }));
    }
    async function step() {
      const began = performance.now();
      if (everyMs) timer = window.setTimeout(noteOverdue, OVERDUE_MS);
      /** @type {Live<T>} */
      const outcome = await load().then(
        (data) => ({ data, at: Date.now(), error: undefined }),
        (error) => ({ error }),
      );
      if (!isWanted) return;
      clearTimeout(timer);
      answeredAt.current = outcome.at ?? answeredAt.current;
      if (everyMs && outcome.error?.status === 0) noteSilence();
      else endSilence();
      setState((old) => ({ ...(old.key === key && old), ...outcome, key, isOverdue: false }));
      const pause = Math.min(
        (performance.now() - began) * PAUSE_PER_WORK,
        everyMs * PAUSE_GROWTH_MAX,
      );
      if (everyMs) timer = window.setTimeout(whenSeen, Math.max(everyMs, pause));
    }
    step();
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [key, everyMs, wanted]);
  return state;
}
