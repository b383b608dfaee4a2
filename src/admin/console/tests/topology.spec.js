// The diagram of the topology.

import { expect } from "@playwright/test";
import { binding, dyingTo, expectText, follow, test } from "./harness.js";

test("a large topology with cycles is drawn in part, and search finds the rest", async ({
  page,
  broker,
  open,
}) => {
  const queues = Array.from({ length: 300 }, (_, at) => ({
    name: `q(${at})`,
    arguments: { "x-dead-letter-exchange": "hub" },
  }));
  const ends = { source: "hub", destination_type: "queue" };
  await broker.define({
    exchanges: [{ name: "hub", type: "fanout", arguments: { "alternate-exchange": "gone" } }],
    queues,
    bindings: [
      { ...ends, destination: "hub", destination_type: "exchange" },
      ...queues.map(({ name }) => ({ ...ends, destination: name })),
    ],
  });
  await open("topology");
  await expect(page.getByRole("link", { name: "All 301 bindings" })).toBeVisible();
  await expect(page.locator(".node.missing")).toContainText("gonemissing");
  expect(await page.locator(".node").count()).toBeLessThan(20);
  await page.getByRole("searchbox").fill("q(277)");
  await follow(page, "queue q(277)");
  await expect(page.locator(".node[aria-current=true]")).toContainText("q(277)0 messages");
  await expect(page.getByRole("link", { name: "exchange hub" })).toBeVisible();
  await expect(page.locator("main > .notice").first(), "what is left out").toBeInViewport();
});

test("a queue is drawn with all its feeders, and with where its dead letters really go", async ({
  page,
  broker,
  open,
}) => {
  const parked = Array.from({ length: 30 }, (_, at) => `parked-${at}`);
  const dying = { "x-dead-letter-exchange": "x-dead", "x-dead-letter-routing-key": "parked-27" };
  const long = "a-name-that-is-too-long-for-a-box-in-the-diagram-and-ends-in-7";
  await broker.define({
    exchanges: Object.entries({
      "x-dead": "direct",
      "x-front": "topic",
      "x-sort": "headers",
      "x-picky": "direct",
    }).map(([name, type]) => ({ name, type })),
    queues: [
      { name: "work", arguments: dying },
      { name: long, arguments: dyingTo("work") },
      { name: "parked-27", arguments: dyingTo("nowhere") },
      ...parked.filter((it) => it !== "parked-27").map((name) => ({ name })),
    ],
    policies: [{ name: "p", pattern: "^x-picky$", definition: { "alternate-exchange": "x-sort" } }],
    bindings: [
      ...parked.map((it) => binding("x-dead", it, it)),
      binding("x-front", "x-sort", "a.*"),
      binding("x-sort", "work", "", { arguments: { "x-match": "any", a: 1, b: 2 } }),
    ],
  });
  await open("topology?queue=work");
  await expect(page.locator(".node title")).toHaveText([
    "work",
    "x-dead",
    "parked-27",
    "nowhere",
    "x-sort",
    "(default exchange)",
    "x-front",
    "x-picky",
    long,
  ]);
  await expect(page.locator(".node.missing title")).toHaveText(["nowhere"]);
  for (const text of ["any: a=1 b=2", "alternate", "dead letters: parked-27", /…[\w-]+ends-in-7/]) {
    await expectText(page, text);
  }
});
