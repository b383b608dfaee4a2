// Times each page of the console against a broker with 100,000 queues. It is a measurement, not a test.

import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { chromium } from "@playwright/test";
import { Broker, dyingTo, logIn } from "./harness.js";
import config from "./playwright.config.js";

const QUEUES = 100_000;
const ROUNDS = 3;

/** Each address, and what shows that it has loaded. */
const PAGES = {
  "": "td a",
  queues: "td a",
  "queues?page=1000&sort=messages_ready&reverse=true": "td a",
  "queues?search=q-7777": "td a",
  "queues/%2F/q-50000": "canvas",
  "queues/%2F/q-50000?tab=browse": ".message",
  exchanges: "td a",
  "exchanges/%2F/events": "td a",
  "exchanges/%2F/events?tab=explain-a-route&explain=true&key=k.777.x": ".hops",
  topology: ".node",
  "topology?exchange=events&explain=true&key=k.777.x": ".node.lit",
  "topology?queue=q-50000": ".node",
  "topology?queue=dead": ".node",
  connections: ".empty h3",
  publishers: ".empty h3",
  vhosts: "td a",
  "vhosts/%2F": "canvas",
  cluster: "td",
  consumers: ".empty h3",
  policies: ".empty h3",
  users: "td a",
};

/** @param {Broker} broker Every queue is bound to one topic exchange, holds a message, and dead-letters to one queue. */
async function fill(broker) {
  const queues = Array.from({ length: QUEUES }, (_, at) => ({
    name: `q-${at}`,
    arguments: dyingTo("dead"),
  }));
  const ends = { source: "events", destination_type: "queue" };
  const bindings = queues.flatMap(({ name }, at) =>
    [`k.${at}.*`, "all"].map((routing_key) => ({ ...ends, destination: name, routing_key })),
  );
  await broker.define({
    exchanges: [{ name: "events", type: "topic" }],
    queues: [...queues, { name: "dead" }],
    bindings,
  });
  await broker.api("POST", "exchanges/%2F/events/publish", {
    routing_key: "all",
    payload: "hello",
  });
}

const broker = new Broker(await mkdtemp(join(tmpdir(), "leveret-console-")));
const browser = await chromium.launch(config.projects?.[0].use?.launchOptions);
try {
  await broker.start();
  await fill(broker);
  const page = await browser.newPage();
  await page.goto(broker.http);
  await logIn(page);
  await page.locator("aside").waitFor();
  for (const [address, sign] of Object.entries(PAGES)) {
    const times = [];
    for (let round = 0; round < ROUNDS; round += 1) {
      await page.goto("about:blank");
      await page.goto(`${broker.http}/#/${address}`, { waitUntil: "commit" });
      const shown = await page.waitForFunction(
        (it) => document.querySelector(it) && performance.now(),
        sign,
      );
      times.push(Math.round(Number(await shown.jsonValue())));
    }
    console.log(`${times.sort((one, other) => one - other).join("\t")} ms\t#/${address}`);
  }
} finally {
  await browser.close();
  await broker.stop();
  await rm(broker.folder, { recursive: true });
}
