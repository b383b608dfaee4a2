// Loading what a page shows, and keeping it fresh.

import { useLayoutEffect, useState } from "preact/hooks";
import { Store, useStore } from "./store.js";

export const REFRESH_MS = 2000;
/** A slow answer lengthens the pause, so that an open tab never keeps the broker busy. */
const PAUSE_PER_WORK = 5;

const generation = new Store(0);

/** Loads everything that is shown again, now. */
export const refresh = () => generation.set(generation.value + 1);

/**
 * @template T
 * @typedef {{ data?: T, error?: Error & { status?: number } }} Live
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
  const [state, setState] = useState(/** @type {Live<T> & { key?: string }} */ ({}));
  const wanted = useStore(generation);
  useLayoutEffect(() => {
    let [isWanted, timer] = [true, 0];
    const whenSeen = () => requestAnimationFrame(() => isWanted && step());
    async function step() {
      const began = performance.now();
      try {
        const data = await load();
        if (isWanted) setState({ key, data });
      } catch (cause) {
        const error = /** @type {Error} */ (cause);
        if (isWanted) setState((old) => ({ ...(old.key === key && old), key, error }));
      }
      const pause = Math.max(everyMs, (performance.now() - began) * PAUSE_PER_WORK);
      if (isWanted && everyMs) timer = window.setTimeout(whenSeen, pause);
    }
    step();
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [key, everyMs, wanted]);
  return state;
}
