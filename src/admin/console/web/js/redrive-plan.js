// Working out by dry runs what a redrive would move, and then moving no more than that.

import { call, get } from "./api.js";

/** @import { Redrive, Table } from "./records.js" */

export const PROGRESS_MS = 400;

/**
 * @typedef {{ queue?: string, reason?: string, routing_key?: string, headers?: Table, count?: number }} Filter
 *
 * @typedef {object} Plan
 * @property {Redrive} found The dry run.
 * @property {Filter[]} runs
 * @property {number} moves How many messages those would move.
 * @property {number} at When it was made.
 */

/** @type {(target: string, request: object) => Promise<Redrive>} */
const start = (target, request) => call("POST", target, { ...request, wait_ms: PROGRESS_MS });

/** @type {(target: string, request: object) => Promise<Redrive>} */
async function runToEnd(target, request) {
  let progress = await start(target, request);
  while (progress.state === "running") {
    await new Promise((resolve) => setTimeout(resolve, PROGRESS_MS));
    progress = await get(target);
  }
  return progress;
}

/**
 * The broker's `count` includes the messages that stay, so ten at the head whose queue is gone would
 * use up a count of ten each time. The count is then spent on one able queue after another.
 * @type {(target: string, filter: Filter) => Promise<Plan>}
 */
export async function plan(target, filter) {
  /** @param {Filter} changes */
  const tryDry = (changes) => runToEnd(target, { ...filter, ...changes, dry_run: true });
  const first = await tryDry({});
  if (!filter.count || !first.failed) {
    const runs = [{ ...filter, count: first.matched }];
    return { found: first, runs, moves: first.matched - first.failed, at: Date.now() };
  }
  const found = await tryDry({ count: undefined });
  const runs = [];
  let moves = 0;
  for (const { queue, exists } of found.targets) {
    if (!exists || moves === filter.count) continue;
    const { matched, failed } = await tryDry({ queue, count: filter.count - moves });
    if (matched > failed) runs.push({ ...filter, queue, count: matched - failed });
    moves += matched - failed;
  }
  return { found, runs, moves, at: Date.now() };
}

/**
 * A single run is only started, as the broker goes on with it by itself.
 * @type {(target: string, plan: Plan) => Promise<number | undefined>} Gives what several have moved.
 */
export async function carryOut(target, { runs }) {
  if (runs.length === 1) return void (await start(target, runs[0]));
  let moved = 0;
  for (const run of runs) moved += (await runToEnd(target, run)).moved;
  return moved;
}
