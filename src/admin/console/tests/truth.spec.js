// The console says only what is so, also when the broker is in trouble.

import { open as openFile, readdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect } from "@playwright/test";
import { binding, expectDialog, expectText, follow, press, stat, test } from "./harness.js";

/** The broker takes this long without figures for a gap. */
const GAP_MS = 15_000;
const MARK = "a body begins here";

/** @param {string} folder Each body that begins with the mark gets a wrong byte. */
async function damageSegments(folder) {
  const names = await readdir(folder, { recursive: true });
  for (const name of names.filter((it) => it.endsWith(".segment"))) {
    const file = await openFile(join(folder, name), "r+");
    const bytes = await file.readFile();
    for (let at = bytes.indexOf(MARK); at >= 0; at = bytes.indexOf(MARK, at + 1)) {
      await file.write("?", at);
    }
    await file.close();
  }
}

test("a broker that stands still is reported, and leaves a gap in the charts", async ({
  page,
  broker,
  open,
}) => {
  await open("");
  await expect(page.getByRole("group", { name: "Core 1" })).toContainText(/\d+% busy/);
  const history = () => broker.api("GET", "overview?lengths_age=60&lengths_incr=5");
  await expect
    .poll(async () => (await history()).queue_totals.messages_details.samples)
    .toBeDefined();
  broker.signal("SIGSTOP");
  await Promise.all([setTimeout(GAP_MS), expectText(page, "this page is out of date")]);
  await expect(page.locator(".stats")).toHaveCSS("filter", "grayscale(1)");
  broker.signal("SIGCONT");
  await expectText(page, "A gap is a time without figures");
  await expect(page.locator(".outdated")).toHaveCount(0);

  broker.signal("SIGSTOP");
  await press(page, "Log out");
  await expect(page.getByLabel("Username")).toBeVisible();
});

test("a purge counts those that wait for a retry, and cannot be cancelled once sent", async ({
  page,
  broker,
  open,
}) => {
  const retry = { "x-delayed-retry-type": "all", "x-delayed-retry-min": 7_200_000 };
  await broker.define({ queues: [{ name: "jobs", arguments: retry }] });
  for (const body of "abc") await broker.publish("jobs", body);
  await broker.take("jobs", 3, "reject_requeue_true");
  await open("queues/%2F/jobs?tab=browse");
  await expect(page.locator(".message .badge")).toHaveText(Array(3).fill(/^due in (2|1\.\d+) h$/));
  await expect(stat(page, "Size")).toHaveText("3 B");
  await press(page, "Purge");
  await expectDialog(page, /in virtual host \/.*3 messages will go: 0 ready, 3 delayed/s);
  await broker.publish("jobs", "d");
  await expectDialog(page, "4 messages will go");

  broker.signal("SIGSTOP");
  await expectDialog(page, /does not answer. This is as of .*4 messages will go/s);
  broker.signal("SIGCONT");
  await expect(page.locator(".outdated")).toHaveCount(0);

  broker.signal("SIGSTOP");
  await press(page, "Purge queue");
  await press(page, "Cancel");
  await expectDialog(page, "too late to cancel");
  await press(page, "Close");
  await press(page, "Publish");
  broker.signal("SIGCONT");
  await expect(page.getByText("The queue was purged.")).toBeVisible();
  await expectDialog(page, "Publish a message");
});

test("a drop is found where it happens, and explained with its headers", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({
    exchanges: [
      { name: "x-dead", type: "fanout", internal: true },
      { name: "x-sort", type: "headers", arguments: { "alternate-exchange": "gone" } },
    ],
    queues: [{ name: "eu" }, { name: "work", arguments: { "x-dead-letter-exchange": "x-dead" } }],
    bindings: [
      binding("x-dead", "x-sort"),
      binding("x-sort", "eu", "", { arguments: { region: "eu" } }),
    ],
  });
  await broker.publish("work", "", { headers: { region: "EU" } });
  await broker.take("work", 1, "reject_requeue_false");
  await open("exchanges/%2F/x-sort?tab=incoming-bindings");
  await expect(page.locator("td a")).toHaveText(["x-dead"]);
  await expect(stat(page, "Published"), "no rate is claimed").toHaveText("–");
  await follow(page, "Unroutable");
  await expect(page.getByRole("row", { name: "work x-dead 1" })).toBeVisible();
  await follow(page, "Explain");
  await expectText(page, 'header `region` is the string "EU"');
  await expectText(page, "The alternate exchange of x-sort, “gone”, does not exist.");
});

test("a client's rate is not shown if it is an average over a long time", async ({
  page,
  broker,
  open,
}) => {
  await broker.client();
  await open("connections");
  await expect(page.locator("[data-label='From client']")).toHaveText(/B\/s$/);
  const list = await broker.api("GET", "connections?page=1");
  list.items[0].rates_span_ms = 600_000;
  await page.route("**/api/connections?*", (route) => route.fulfill({ json: list }));
  await expect(page.locator("[data-label='From client']")).toHaveText("measuring…");
});

test("a disk alarm is shown on every page", async ({ page, broker, open }) => {
  await broker.restart("--disk-free-limit=1000000GB");
  await open("queues");
  await expect(page.getByRole("alert")).toHaveText(
    "The disk is nearly full, and publishers are blocked.",
  );
  await follow(page, "Cluster");
  await expect(page.getByRole("row", { name: "disk nearly full" })).toBeVisible();
});

test("a damaged queue is named, and offers nothing that would fail", async ({
  page,
  broker,
  open,
}) => {
  await broker.restart("--cores=1", "--memory-limit=35MiB");
  await broker.define({ queues: [{ name: "backlog" }] });
  const [client, body] = [await broker.client(), Buffer.from(MARK.padEnd(64 * 1024))];
  for (let sent = 0; sent < 200; sent += 1) client.sendToQueue("backlog", body);
  await client.waitForConfirms();
  const inMemory = async () => (await broker.api("GET", "queues/%2F/backlog")).messages_ram;
  await expect.poll(inMemory).toBeLessThan(100);
  broker.signal("SIGSTOP");
  // A file may still go while the broker comes to a halt.
  await expect(() => damageSegments(broker.folder)).toPass();
  broker.signal("SIGCONT");
  await client.consume("backlog", () => {}, { noAck: true }).catch(() => {});

  await open("queues");
  await expect(page.getByRole("alert")).toContainText(/stopped by damaged files: 1.*backlog/);
  await expect(page.getByRole("row", { name: "backlog stopped" })).toBeVisible();
  await follow(page, "backlog");
  await expectText(page, "leveret check --repair");
  await expect(page.locator(".heading button")).toHaveText(["Delete"]);
});
