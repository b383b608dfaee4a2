// What the broker would take, as RabbitMQ does, but nobody can have meant.

import { exchangePath, find, queuePath } from "./api.js";

const TARGETS = ["dead-letter-exchange", "dead-letter-routing-key", "alternate-exchange"];

/** @param {string} name */
export function checkName(name) {
  if (name !== name.trim()) throw new Error("The name begins or ends with a space.");
  if (/\p{Cc}/u.test(name)) throw new Error("The name has a control character.");
}

/**
 * Whether two definitions of a policy send dead letters and unroutable messages the same way.
 * @type {(one: import("./records.js").Table, other: import("./records.js").Table) => boolean}
 */
export const haveSameTargets = (one, other) => TARGETS.every((it) => one[it] === other[it]);

/**
 * Refuses a dead-letter or an alternate exchange that would lose its messages.
 * @param {string} vhost
 * @param {import("./records.js").Table} settings Arguments, or a policy's definition.
 * @param {string} [queue] The one that is being made, and so does not exist yet.
 */
export async function checkTargets(vhost, settings, queue) {
  /** @param {string} name */
  const setting = (name) => settings[`x-${name}`] ?? settings[name];
  if (setting("alternate-exchange") === "") throw new Error("The alternate exchange is empty.");
  for (const role of ["dead-letter", "alternate"]) {
    const name = setting(`${role}-exchange`);
    if (name && typeof name === "string" && !(await find(exchangePath({ vhost, name })))) {
      throw new Error(`The ${role} exchange “${name}” does not exist. Create it first.`);
    }
  }
  if (setting("dead-letter-exchange") !== "") return;
  const name = setting("dead-letter-routing-key");
  if (!name || typeof name !== "string") {
    throw new Error(
      "The dead-letter exchange is empty. Name one, or give a queue's name as the dead-letter routing key.",
    );
  }
  if (name !== queue && !(await find(queuePath({ vhost, name })))) {
    throw new Error(`The dead-letter queue “${name}” does not exist. Create it first.`);
  }
}
