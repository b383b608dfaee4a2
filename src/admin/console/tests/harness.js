// Gives each test a broker of its own, and fails it if the page breaks its policy or throws.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test as base, expect } from "@playwright/test";

/** @import { Page } from "@playwright/test" */

const BINARY =
  process.env.LEVERET_BIN ?? join(import.meta.dirname, "../../../../target/debug/leveret");

export class Broker {
  http = "";
  amqp = "";
  /** @type {import("node:child_process").ChildProcess[]} */
  #children = [];

  /** @param {string[]} args */
  run(...args) {
    const child = spawn(BINARY, args, { stdio: ["ignore", "ignore", "pipe"] });
    this.#children.push(child);
    return child;
  }

  /** @param {string} folder */
  async start(folder) {
    const ports = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--metrics=off"];
    const child = this.run("serve", ...ports, "--cores=2", `--data-dir=${folder}`);
    let log = "";
    for await (const line of createInterface(child.stderr)) {
      log += `${line}\n`;
      const [amqp, http] = ["AMQP", "HTTP"].map((it) => log.match(`listening for ${it} on (\\S+)`));
      if (amqp && http) {
        [this.amqp, this.http] = [`amqp://${amqp[1]}`, `http://${http[1]}`];
        break;
      }
    }
    child.stderr.resume();
    expect(this.http, log).not.toBe("");
  }

  async stop() {
    for (const child of this.#children.splice(0)) {
      if (child.kill("SIGKILL")) await once(child, "exit");
    }
  }

  /** @type {(method: string, path: string, body?: object) => Promise<any>} */
  async api(method, path, body) {
    const headers = { authorization: `Basic ${btoa("guest:guest")}`, connection: "close" };
    const response = await fetch(`${this.http}/api/${path}`, {
      method,
      headers,
      body: JSON.stringify(body),
    });
    const text = await response.text();
    expect(response.ok, `${method} ${path}: ${text}`).toBe(true);
    return text && JSON.parse(text);
  }

  /** @type {(definitions: Record<string, object[]>) => Promise<void>} */
  define(definitions) {
    return this.api("POST", "definitions/%2F", definitions);
  }

  /** @type {(queue: string, payload: string | Buffer, properties?: object) => Promise<void>} */
  async publish(queue, payload, properties) {
    const body = { payload: Buffer.from(payload).toString("base64"), payload_encoding: "base64" };
    const message = { routing_key: queue, properties, ...body };
    await this.api("POST", "exchanges/%2F/amq.default/publish", message);
  }

  /** @type {(queue: string, count: number, ackmode?: string) => Promise<any[]>} */
  take(queue, count, ackmode = "ack_requeue_false") {
    return this.api("POST", `queues/%2F/${queue}/get`, { count, ackmode });
  }
}

/** @type {(page: Page, name?: string, password?: string) => Promise<void>} */
export async function logIn(page, name = "guest", password = name) {
  await page.getByLabel("Username").fill(name);
  await page.getByLabel("Password").fill(password);
  await page.keyboard.press("Enter");
}

/** @type {(page: Page, name: string) => Promise<void>} */
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** @type {(page: Page, name: string) => Promise<void>} */
export const follow = (page, name) => page.getByRole("link", { name, exact: true }).click();

/** @type {(page: Page, name: string) => import("@playwright/test").Locator} */
export const stat = (page, name) =>
  page.getByRole("group", { name, exact: true }).locator("strong");

/** @typedef {{ broker: Broker, open: (address: string) => Promise<void> }} Fixtures */

/** @type {ReturnType<typeof base.extend<Fixtures>>} */
export const test = base.extend({
  // biome-ignore lint/correctness/noEmptyPattern: Playwright reads a fixture's needs from this.
  broker: async ({}, use) => {
    const [broker, folder] = [new Broker(), await mkdtemp(join(tmpdir(), "leveret-console-"))];
    try {
      await broker.start(folder);
      await use(broker);
    } finally {
      await broker.stop();
      await rm(folder, { recursive: true });
    }
  },
  page: async ({ page, broker }, use) => {
    /** @type {string[]} */
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
    page.on(
      "console",
      (it) => /Content.Security|Trusted/i.test(it.text()) && faults.push(it.text()),
    );
    page.on("request", (it) => it.url().startsWith(`${broker.http}/`) || faults.push(it.url()));
    await use(page);
    expect(faults).toEqual([]);
  },
  open: ({ page, broker }, use) =>
    use(async (address) => {
      await page.goto(`${broker.http}/#/${address}`);
      await logIn(page);
      await expect(page.getByRole("button", { name: "Log out" })).toBeVisible();
    }),
});
