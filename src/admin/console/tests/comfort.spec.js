// A view survives navigation, and a phone or a keyboard alone will do.

import { expect } from "@playwright/test";
import { expectText, follow, press, test } from "./harness.js";

test("a view survives a back link, a delete and a change of tab", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({ queues: ["a1", "a2", "b"].map((name) => ({ name })) });
  await open("queues?vhost=%2F&search=a&sort=name&reverse=true");
  await follow(page, "a1");
  await page.locator("a.parent").click();
  await expect(page.locator("td a")).toHaveText(["a2", "a1"]);
  await follow(page, "a2");
  await press(page, "Delete");
  await press(page, "Delete queue");
  await expect(page.locator("td a")).toHaveText(["a1"]);
  expect(page.url()).toContain("vhost=%2F");

  await open("exchanges/%2F/amq.default?tab=explain-a-route");
  await page.getByLabel("Routing key").fill("b");
  await page.getByLabel("Properties").fill('{"message_id": "m"}');
  await press(page, "Explain");
  await follow(page, "Bindings");
  await follow(page, "Explain a route");
  await expect(page.getByRole("list", { name: "Queues reached" })).toHaveText("b");
  await expect(page.getByLabel("Properties")).toHaveValue('{"message_id": "m"}');
});

test("a link to a virtual host that the user may not enter has a way out", async ({
  page,
  broker,
  open,
}) => {
  await broker.api("PUT", "users/ann", { password: "ann", tags: "management" });
  await open("queues?vhost=%2F", "ann");
  await expectText(page, "You have no permissions in this virtual host.");
  await expect(page.getByRole("link", { name: "Exchanges" })).toHaveAttribute(
    "href",
    "#/exchanges",
  );
  await follow(page, "Go to all that you can see");
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();
});

test("the keyboard leaves the search box, and the next page begins at its top", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({
    queues: Array.from({ length: 120 }, (_, at) => ({ name: `q${100 + at}` })),
  });
  await open("queues");
  await press(page, "Next page");
  await expect(page.getByRole("link", { name: "q150" })).toBeInViewport();
  await page.keyboard.type("/q2");
  await page.keyboard.press("Escape");
  await expect(page.locator("main")).toBeFocused();
  for (const [key, typed, first] of [
    ["ArrowDown", "1", "q210"],
    ["Enter", "7", "q217"],
  ]) {
    await page.keyboard.press("/");
    await page.keyboard.press("End");
    await page.keyboard.type(typed);
    await page.keyboard.press(key);
    await expect(page.getByRole("link", { name: first })).toBeFocused();
  }
});

test("on a phone a name and its figures are seen together", async ({ page, broker, open }) => {
  const name = `${"billing.".repeat(12)}7`;
  await broker.define({ queues: [{ name }] });
  await broker.client(name);
  await page.setViewportSize({ width: 390, height: 800 });
  for (const [address, figure] of [
    ["connections", "From client"],
    ["queues", "Out"],
  ]) {
    await open(address);
    await expect(page.locator(`[data-label='${figure}']`)).toBeInViewport({ ratio: 1 });
    await expect(page.getByRole("link", { name })).toBeInViewport({ ratio: 1 });
  }
  await follow(page, name);
  const figure = page.locator(".stats strong").first();
  const overrun = await figure.evaluate((it) => {
    it.textContent = "1,234,567,890";
    return [it.scrollWidth - it.clientWidth, document.documentElement.scrollWidth - innerWidth];
  });
  expect(Math.max(...overrun)).toBeLessThanOrEqual(0);
});
