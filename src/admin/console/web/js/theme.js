// Light or dark: as the system says, until the user chooses.

import { Store } from "./store.js";

const KEY = "leveret.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const current = () => localStorage.getItem(KEY) ?? (systemIsDark.matches ? "dark" : "light");

export const theme = new Store(current());

function apply() {
  document.documentElement.dataset.theme = current();
  theme.set(current());
}

export function switchTheme() {
  localStorage.setItem(KEY, current() === "dark" ? "light" : "dark");
  apply();
}

systemIsDark.addEventListener("change", apply);
apply();
