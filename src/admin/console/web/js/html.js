// The one way to make elements. A value put into a template becomes text, never markup.

import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);

/** @typedef {import("preact").ComponentChildren} Content */
