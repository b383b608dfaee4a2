// Gives each test a broker of its own, and fails it if the page breaks its policy or throws.

import { spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test as base, expect } from "@playwright/test";
import { connect } from "amqplib";

/** @import { Locator, Page } from "@playwright/test" */

const BINARY =
  process.env.LEVERET_BIN ?? join(import.meta.dirname, "../../../../target/debug/leveret");

export class Broker {
  http = "";
  https = "";
  amqp = "";
  /** An address of its own, so that nothing takes its port while it restarts. */
  host = `127.${randomInt(1, 255)}.${randomInt(255)}.${randomInt(1, 255)}`;
  /** @type {import("node:child_process").ChildProcess | undefined} */
  #process;

  /** @param {string} folder */
  constructor(folder) {
    this.folder = folder;
  }

  /** @param {string[]} flags */
  async start(...flags) {
    const http = this.http ? new URL(this.http).host : `${this.host}:0`;
    const ports = [`--listen=${this.host}:0`, `--http=${http}`, "--metrics=off"];
    const cores = flags.some((it) => it.startsWith("--cores")) ? [] : ["--cores=2"];
    const args = ["serve", ...ports, ...cores, `--data-dir=${this.folder}`, ...flags];
    const child = spawn(BINARY, args, { stdio: ["ignore", "ignore", "pipe"] });
    this.#process = child;
    const wanted = ["AMQP", "HTTP", ...(String(flags).includes("--https") ? ["HTTPS"] : [])];
    let log = "";
    for await (const line of createInterface(child.stderr)) {
      log += `${line}\n`;
      const found = wanted.map((it) => log.match(`listening for ${it} on (\\S+)`)?.[1]);
      if (found.includes(undefined)) continue;
      [this.amqp, this.http, this.https] = wanted.map(
        (it, at) => `${it.toLowerCase()}://${found[at]}`,
      );
      return void child.stderr.resume();
    }
    throw new Error(log);
  }

  async stop() {
    const child = this.#process;
    this.#process = undefined;
    if (child?.kill("SIGKILL")) await once(child, "exit");
  }

  /** @param {string[]} flags */
  async restart(...flags) {
    await this.stop();
    await this.start(...flags);
  }

  /** @param {"SIGSTOP" | "SIGCONT"} signal */
  signal(signal) {
    this.#process?.kill(signal);
  }

  /** A channel of a new AMQP client, which lasts as long as the broker. */
  async client(name = "client") {
    const connection = await connect(this.amqp, { clientProperties: { connection_name: name } });
    const channel = await connection.createConfirmChannel();
    connection.on("error", () => {});
    channel.on("error", () => {});
    return Object.assign(channel, {
      closed: new Promise((resolve) => connection.on("close", resolve)),
    });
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

/** @type {(page: Page | Locator, name: string) => Promise<void>} */
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** @type {(page: Page | Locator, name: string) => Promise<void>} */
export const follow = (page, name) => page.getByRole("link", { name, exact: true }).click();

/** @type {(page: Page, name: string) => Locator} */
export const stat = (page, name) =>
  page.getByRole("group", { name, exact: true }).locator("strong");

/** @type {(page: Page, name: string) => Promise<void>} For a button that the page has too. */
export const confirm = (page, name) =>
  page.getByRole("dialog").getByRole("button", { name, exact: true }).click();

/** @type {(page: Page, text: string | RegExp) => Promise<void>} */
export const expectDialog = (page, text) => expect(page.getByRole("dialog")).toContainText(text);

/** @type {(page: Page, text: string | RegExp) => Promise<void>} */
export const expectText = (page, text) => expect(page.locator("main")).toContainText(text);

/** @param {string} queue The arguments that send dead letters straight there. */
export const dyingTo = (queue) => ({
  "x-dead-letter-exchange": "",
  "x-dead-letter-routing-key": queue,
});

/** @type {(source: string, destination: string, routing_key?: string, more?: object) => object} An exchange's name begins with x. */
export const binding = (source, destination, routing_key = "", more = {}) => {
  const destination_type = destination.startsWith("x") ? "exchange" : "queue";
  return { source, destination, destination_type, routing_key, ...more };
};

/** @typedef {{ broker: Broker, open: (address: string, user?: string) => Promise<void> }} Fixtures */

/** @type {ReturnType<typeof base.extend<Fixtures>>} */
export const test = base.extend({
  // biome-ignore lint/correctness/noEmptyPattern: Playwright reads a fixture's needs from this.
  broker: async ({}, use) => {
    const folder = await mkdtemp(join(tmpdir(), "leveret-console-"));
    const broker = new Broker(join(folder, "data"));
    try {
      await broker.start();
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
    page.on("request", (it) => it.url().includes(`://${broker.host}:`) || faults.push(it.url()));
    await use(page);
    expect(faults).toEqual([]);
  },
  open: ({ page, broker }, use) =>
    use(async (address, user) => {
      const isFirst = page.url() === "about:blank";
      await page.goto(`${broker.http}/#/${address}`);
      if (isFirst) await logIn(page, user);
      await expect(page.getByRole("button", { name: "Log out" })).toBeVisible();
    }),
});
