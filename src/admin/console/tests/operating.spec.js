// An operator's daily jobs.

import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect } from "@playwright/test";
import {
  Broker,
  binding,
  confirm,
  expectDialog,
  expectText,
  follow,
  press,
  stat,
  test,
} from "./harness.js";
import { downloadsPath } from "./playwright.config.js";

test("a virtual host is made, given a quota and a topic permission, and deleted", async ({
  page,
  broker,
  open,
}) => {
  await open("vhosts");
  await press(page, "New virtual host");
  await page.getByLabel("Name").fill("shop");
  await press(page, "Create virtual host");
  await press(page, "Edit limits");
  await page.getByLabel("Stored bytes").fill("1 KiB");
  await page.getByLabel("Queues").fill("5");
  await press(page, "Save");
  await expect(page.getByRole("region", { name: "Limits" })).toContainText(
    "Queues5Stored bytes1 KiB",
  );
  await press(page, "Add topic permission");
  await page.getByLabel("User", { exact: true }).fill("guest");
  await page.getByLabel("Exchange", { exact: true }).fill("amq.topic");
  await page.getByLabel("Write").fill("^eu");
  await press(page, "Add");
  await expect(page.getByRole("row", { name: "guest amq.topic ^eu .*" })).toBeVisible();

  await broker.api("PUT", "queues/shop/orders", {});
  const large = { routing_key: "orders", payload: "x".repeat(100_000) };
  await broker.api("POST", "exchanges/shop/amq.default/publish", large);
  await follow(page, "Overview");
  await expectText(page, "shop has reached its quota");
  await follow(page, "shop");
  await press(page, "Delete virtual host…");
  await expectDialog(page, "1 queue with 1 message will go");
  await page.getByLabel("Type its name").fill("shop");
  await press(page, "Delete virtual host");
  await expect(page.locator("td a")).toHaveText(["/"]);
});

test("an operator policy is made, and marks the queues that it limits", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({
    queues: [{ name: "tmp", arguments: { "x-dead-letter-exchange": "amq.fanout" } }],
  });
  await open("policies?tab=operator");
  await press(page, "New operator policy");
  await page.getByLabel("Name").fill("cap");
  await page.getByLabel("Pattern").fill("^tmp");
  await press(page, "+ message-ttl");
  await press(page, "Create policy");
  await press(page, "Delete");
  await expectDialog(page, "applies to 1 queue: tmp.");
  await open("queues");
  await expect(page.locator("td .badge")).toHaveText([
    "classic",
    "operator policy: cap",
    "TTL",
    "DLX",
  ]);
});

test("definitions go out and come back with their digits", async ({ page, broker, open }) => {
  const queue = `{"name": "${broker.host}", "vhost": "/", "arguments": {"x-max-length": 9007199254740993}}`;
  /** @param {string} text */
  async function upload(text) {
    await writeFile(`${broker.folder}.json`, text);
    await page.getByLabel("File").setInputFiles(`${broker.folder}.json`);
    await press(page, "Import…");
  }
  await open("definitions");
  await upload('{"users": [{"name": "guest", "tags": []}]}');
  await expectDialog(page, "These users get the file's passwords and tags: guest.");
  await press(page, "Import");
  await expectDialog(page, "No administrator would be left");
  await press(page, "Cancel");
  await upload(`{"queues": [${queue}], "shovels": [{}]}`);
  await press(page, "Import");
  await expectText(page, /"shovels": left out/);

  await press(page, "Download");
  await expect(async () => {
    const paths = (await readdir(downloadsPath)).map((it) => join(downloadsPath, it));
    const texts = await Promise.all(paths.map((it) => readFile(it, "utf8")));
    const own = texts.findIndex((it) => it.includes(`"${broker.host}"`));
    expect(texts[own]).toContain('"x-max-length":9007199254740993');
    await rm(paths[own]);
  }).toPass();
});

test("a stuck consumer and a queue's publishers are named", async ({ page, broker, open }) => {
  const wide = Array.from({ length: 25 }, (_, at) => `wide-${at}`);
  await broker.define({
    queues: ["feed", ...wide].map((name) => ({ name })),
    bindings: wide.map((it) => binding("amq.fanout", it)),
  });
  const [fine, stuck] = [await broker.client("fine"), await broker.client("stuck")];
  await stuck.prefetch(2);
  await stuck.consume("feed", () => {});
  await fine.consume("feed", (it) => it && fine.ack(it));
  for (const body of "abcdefgh") fine.sendToQueue("feed", Buffer.from(body));
  stuck.publish("amq.fanout", "", Buffer.from(""));
  await open("consumers");
  await expect(page.locator("tbody tr").first()).toContainText(/^stuckfeed.*prefetch full22/);
  await follow(page.locator("tbody tr").first(), "feed");
  await page.locator(".tabs").getByText("Publishers").click();
  await expect(page.locator("td:first-child")).toHaveText(["fine"]);
  await open("queues/%2F/wide-24?tab=publishers");
  await expect(page.locator("td:first-child")).toHaveText([/^stuck/]);

  await open("exchanges/%2F/amq.fanout?tab=explain-a-route&explain=true");
  const reached = page.getByRole("list", { name: "Queues reached" });
  await press(reached, "Show 5 more");
  await expect(reached.getByRole("link")).toHaveCount(25);
});

test("a tap shows what passes, and a delayed message when it is due", async ({
  page,
  broker,
  open,
}) => {
  const delayed = {
    name: "x-later",
    type: "x-delayed-message",
    arguments: { "x-delayed-type": "fanout" },
  };
  await broker.define({ exchanges: [delayed] });
  await open("exchanges/%2F/x-later?tab=tap");
  await expectText(page, "Listening");
  const message = {
    routing_key: "k",
    payload: "<b>é</b>",
    properties: { headers: { "x-delay": 7_200_000 } },
  };
  await broker.api("POST", "exchanges/%2F/x-later/publish", message);
  await expect(page.locator(".preview")).toHaveText(["<b>é</b>"]);
  await follow(page, "Browse");
  await expect(page.locator(".message .badge")).toHaveText(/^due in (2|1\.\d+) h$/);
  await follow(page, "Activity");
  await expect(page.getByRole("img", { name: "Message rates" }).locator("canvas")).toBeVisible();
});

test("what could only fail is not offered", async ({ page, broker, open }) => {
  const rights = { configure: "", write: "", read: "^(log|own)$" };
  await broker.api("PUT", "users/mo", {
    password: "mo",
    tags: "monitoring",
    permissions: { "/": rights },
  });
  await broker.define({ queues: [{ name: "log", type: "stream" }, { name: "other" }] });
  await (await broker.client("app")).assertQueue("own", { exclusive: true });
  for (const [queue, tabs] of Object.entries({ log: ["Browse", "Tap"], own: [], other: [] })) {
    await open(`queues/%2F/${queue}`, "mo");
    await expect(page.locator("h1")).toHaveText(queue);
    await expect(page.locator(".tabs a")).toHaveText([
      "Activity",
      "Publishers",
      ...tabs,
      "Time in queue",
      "Bindings",
    ]);
    await expect(page.locator(".heading button")).toHaveCount(0);
  }
  await follow(page, "Connections");
  await follow(page, "app");
  await expect(page.locator("h1")).toHaveText("app");
  await expect(page.locator(".heading button")).toHaveCount(0);
});

test("a user is told that the clients of others are hidden, and has no link to them", async ({
  page,
  broker,
  open,
}) => {
  const permissions = { "/": { configure: "", write: "", read: "" } };
  await broker.api("PUT", "users/ann", { password: "ann", tags: "management", permissions });
  await broker.define({ queues: [{ name: "feed" }] });
  await (await broker.client("app")).consume("feed", () => {});
  await open("consumers", "ann");
  await expect(page.locator("td:first-child")).toHaveText(["app"]);
  await expect(page.locator("td a")).toHaveText(["feed"]);
  await follow(page, "Connections");
  await expectText(page, "You see only your own clients.");
});

test("a cluster shows a node that is down, and drains another", async ({ page, broker, open }) => {
  const others = ["b", "c"].map((it) => new Broker(`${broker.folder}-${it}`));
  const nodes = [broker, ...others];
  const list = nodes.map((it, at) => `${"abc"[at]}=${it.host}:25672`).join();
  await broker.stop();
  broker.folder += "-a";
  await writeFile(`${broker.folder}.key`, "k".repeat(32));
  const flags = ["--cores=1", `--cluster=${list}`, `--cluster-key-file=${broker.folder}.key`];
  try {
    await Promise.all(nodes.map((it, at) => it.start(`--node=${"abc"[at]}`, ...flags)));
    await expect(() => broker.define({ queues: [{ name: "kept" }] })).toPass();
    await open("cluster");
    await expect(stat(page, "Running")).toHaveText("3 of 3");
    const row = (/** @type {string} */ name) => page.getByRole("row", { name: `@${name} ` });
    await press(row("b"), "Drain");
    await confirm(page, "Drain node");
    await expect(row("b")).toContainText("drained");
    await others[1].stop();
    await expect(page.getByRole("row", { name: /^\S+@c down/ })).toBeVisible();
    await expect(page.getByRole("row", { name: /^kept .*2 of 3 copies/ })).toBeVisible();
  } finally {
    await Promise.all(others.map((it) => it.stop()));
  }
});
