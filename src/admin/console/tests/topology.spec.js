// The diagram of the topology.

import { expect } from "@playwright/test";
import { follow, test } from "./harness.js";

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
  await expect(page.getByRole("link", { name: "exchange gone" })).toContainText("missing");
  expect(await page.locator(".node").count()).toBeLessThan(20);
  await page.getByRole("searchbox").fill("q(277)");
  await follow(page, "queue q(277)");
  await expect(page.locator(".node[aria-current=true]")).toContainText("q(277)0 messages");
  await expect(page.getByRole("link", { name: "exchange hub" })).toBeVisible();
});
