// A value that lives outside any component, and redraws those that use it.

import { useLayoutEffect, useState } from "preact/hooks";

/** @template T */
export class Store {
  /** @type {Set<() => void>} */
  watchers = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    this.value = value;
    for (const watcher of this.watchers) watcher();
  }
}

/** @type {<T>(store: Store<T>) => T} */
export const useStore = (store) => {
  const [, redraw] = useState({});
  useLayoutEffect(() => {
    const watcher = () => redraw({});
    store.watchers.add(watcher);
    return () => void store.watchers.delete(watcher);
  }, [store]);
  return store.value;
};
