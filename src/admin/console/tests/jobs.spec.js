// The four jobs: explain, browse, redrive and time in queue.

import { expect } from "@playwright/test";
import { dyingTo, expectDialog, expectText, follow, press, stat, test } from "./harness.js";

test("an explained route names its near miss and lights up", async ({ page, broker, open }) => {
  const bound = { source: "sorter", destination_type: "queue" };
  await broker.define({
    exchanges: [
      { name: "front", type: "topic" },
      { name: "sorter", type: "headers" },
    ],
    queues: [{ name: "words" }, { name: "numbers" }],
    bindings: [
      { source: "front", destination: "sorter", destination_type: "exchange", routing_key: "a.*" },
      { ...bound, destination: "words", arguments: { count: "5" } },
      { ...bound, destination: "numbers", arguments: { count: 5 } },
    ],
  });
  await broker.api("POST", "exchanges/%2F/front/publish", { routing_key: "b.lost", payload: "" });
  await open("exchanges/%2F/front?tab=unroutable");
  await follow(page, "Explain");
  await expect(page.getByLabel("Routing key")).toHaveValue("b.lost");
  await expect(page.getByText("Reaches no queue")).toBeVisible();

  await page.getByLabel("Routing key").fill("a.b");
  await page.getByLabel("Headers").fill('{"count": "5"}');
  await press(page, "Explain");
  await expect(page.getByRole("list", { name: "Queues reached" })).toHaveText("words");
  await expect(page.getByRole("list", { name: "Hops" })).toContainText(
    "the binding wants the integer 5",
  );

  await follow(page, "See this route in the topology");
  await expect(page.getByRole("link", { name: "on the route" }).locator("title")).toHaveText([
    "front",
    "sorter",
    "words",
  ]);
  await expect(page.getByRole("link", { name: "queue numbers", exact: true })).toBeVisible();
  expect(await broker.take("words", 1), "nothing was published").toEqual([]);
});

test("browsing pages through a queue and leaves it as it was", async ({ page, broker, open }) => {
  await broker.define({ queues: [{ name: "jobs" }] });
  const bodies = Array.from({ length: 30 }, (_, at) => `job ${at + 1}`);
  for (const body of bodies) await broker.publish("jobs", body);
  await open("queues/%2F/jobs");
  await follow(page, "Browse");
  await expect(page.locator(".preview")).toHaveText(bodies.slice(0, 25));
  await press(page, "Next page");
  await page.reload();
  await expect(page.locator(".preview")).toHaveText(bodies.slice(25));
  await page.getByLabel("Go to position").fill("29");
  await page.keyboard.press("Enter");
  await expect(page.locator(".preview")).toHaveText(bodies.slice(28));
  await follow(page, "Unacked");
  await expect(page.getByRole("heading", { name: "No messages" })).toBeVisible();
  const taken = await broker.take("jobs", 31);
  expect(taken.map((it) => [it.payload, it.redelivered])).toEqual(bodies.map((it) => [it, false]));
});

test("a redrive is tried dry, asks, and moves what matches", async ({ page, broker, open }) => {
  await broker.define({ queues: [{ name: "dead" }, { name: "work", arguments: dyingTo("dead") }] });
  for (const tenant of ["a", "b", "a"])
    await broker.publish("work", tenant, { headers: { tenant } });
  await broker.take("work", 3, "reject_requeue_false");
  await open("queues/%2F/dead?tab=redrive");
  await expect(stat(page, "Ready")).toHaveText("3");

  await page.getByLabel("With headers").fill('{"tenant": "a"}');
  await press(page, "Dry run");
  await expect(page.getByRole("region", { name: "Dry run" })).toContainText("Done");
  await expect(stat(page, "Matched")).toHaveText("2");
  await expect(page.getByRole("row", { name: "work 2" })).toBeVisible();
  expect(await broker.take("work", 3)).toEqual([]);

  await follow(page, "Bindings");
  await follow(page, "Redrive");
  await expect(page.getByLabel("With headers")).toHaveValue('{"tenant": "a"}');
  await expect(stat(page, "Would move")).toHaveText("2");
  await page.getByLabel("Died in queue").fill("work");
  await expectText(page, "No dry run with this filter");
  await press(page, "Redrive…");
  await expectDialog(page, /work.*"tenant": "a".*2 messages will move/s);
  await broker.publish("work", "later", { headers: { tenant: "a" } });
  await broker.take("work", 1, "reject_requeue_false");
  await press(page, "Redrive");
  await expect(stat(page, "Moved")).toHaveText("2");
  await expect(page.getByRole("progressbar")).toHaveJSProperty("position", 1);
  await expect(stat(page, "Ready")).toHaveText("2");
  expect((await broker.take("work", 3)).map((it) => it.payload)).toEqual(["a", "a"]);
});

test("a dry run says what would stay because its queue is full", async ({ page, broker, open }) => {
  const work = { name: "work", arguments: { ...dyingTo("dead"), "x-max-length": 1 } };
  await broker.define({ queues: [{ name: "dead" }, work] });
  for (const body of "abc") await broker.publish("work", body);
  await open("queues/%2F/dead?tab=redrive");
  await expect(stat(page, "Ready")).toHaveText("2");
  await press(page, "Dry run");
  await expect(stat(page, "Would stay")).toHaveText("2");
  await expect(page.getByRole("region", { name: "Dry run" })).toContainText("would stay here");
  await press(page, "Redrive…");
  await expectDialog(page, "Their queues are missing or full.");
  await press(page, "Cancel");
  await broker.api("POST", "queues/%2F/dead/redrive", {});
  await expect(page.getByRole("region", { name: "Latest redrive" })).toContainText("Nothing moved");
});

test("a limited redrive passes over those that cannot go back", async ({ page, broker, open }) => {
  const sources = ["gone", "one", "other"];
  const queues = sources.map((name) => ({ name, arguments: dyingTo("dead") }));
  await broker.define({ queues: [{ name: "dead" }, ...queues] });
  for (const queue of sources) {
    for (const body of "ab") await broker.publish(queue, body);
    await broker.take(queue, 2, "reject_requeue_false");
    await expect
      .poll(async () => (await broker.api("GET", `queues/%2F/${queue}`)).messages)
      .toBe(0);
  }
  await broker.api("DELETE", "queues/%2F/gone");
  await open("queues/%2F/dead?tab=redrive");
  await press(page, "Redrive…");
  await expectDialog(page, /4 messages will move.*Up to 2 more will move, if their queue exists/s);
  await press(page, "Cancel");
  await page.getByLabel("At most").fill("3");
  await press(page, "Redrive…");
  await expectDialog(page, "3 messages will move");
  await press(page, "Redrive");
  await expect(page.getByText("Moved 3 messages")).toBeVisible();
  expect(
    [await broker.take("one", 3), await broker.take("other", 3)].map((it) => it.length),
  ).toEqual([2, 1]);
});

test("time in queue shows the oldest message and the waits", async ({ page, broker, open }) => {
  await broker.define({ queues: [{ name: "slow" }] });
  await open("queues/%2F/slow?tab=time-in-queue");
  await expect(page.getByRole("heading", { name: "No waits measured yet" })).toBeVisible();
  await expect(stat(page, "Oldest message")).toHaveText("–");
  for (const body of "abcd") await broker.publish("slow", body);
  await broker.take("slow", 3);
  await expect(stat(page, "Measured")).toHaveText("3");
  await expect(stat(page, "Median"), "a bucket gives only a range").toHaveText(/^(up|.+) to \d/);
  await expect(stat(page, "Oldest message")).toHaveText(/^[1-9][\d.]* (ms|s|min)$/);
  await expect(
    page.getByRole("img", { name: /Histogram: [123] waited/ }).locator("canvas"),
  ).toBeVisible();
});
