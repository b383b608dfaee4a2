// Lists, and making and removing things.

import { expect } from "@playwright/test";
import { confirm, follow, press, stat, test } from "./harness.js";

test("a queue is made, filled, purged and deleted, each after asking", async ({
  page,
  broker,
  open,
}) => {
  await open("queues");
  await press(page, "New queue");
  await page.getByLabel("Name").fill("orders");
  await page.getByLabel("Arguments").fill("[1]");
  await press(page, "Create queue");
  await expect(page.getByRole("alert")).toContainText("must be a JSON object");
  await page.getByLabel("Arguments").fill('{"x-max-length": 9007199254740993}');
  await press(page, "Create queue");
  await expect(page.getByText("x-max-length: 9007199254740993")).toBeVisible();

  await press(page, "Publish");
  await page.getByLabel("Body").fill("hello");
  await confirm(page, "Publish");
  await expect(stat(page, "Ready")).toHaveText("1");

  await press(page, "Purge");
  await expect(page.getByRole("button", { name: "Cancel" })).toBeFocused();
  await page.keyboard.press("Escape");
  expect((await broker.api("GET", "queues/%2F/orders")).messages).toBe(1);
  await press(page, "Purge");
  await press(page, "Purge queue");
  await expect(stat(page, "Ready")).toHaveText("0");
  await press(page, "Delete");
  await press(page, "Delete queue");
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();
  await page.goBack();
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
});

test("a list is paged, sorted and searched, also by keyboard", async ({ page, broker, open }) => {
  await broker.define({
    queues: Array.from({ length: 120 }, (_, at) => ({ name: `q${100 + at}` })),
  });
  await broker.publish("q177", "");
  await open("");
  const first = page.locator("td a").first();
  await page.keyboard.type("gq");
  await press(page, "Next page");
  await expect(page.getByText("51–100 of 120")).toBeVisible();
  await expect(first).toHaveText("q150");
  await press(page, "Ready");
  await expect(first).toHaveText("q177");
  await page.keyboard.type("/q219");
  await expect(page.getByText("1–1 of 1")).toBeVisible();
  await page.reload();
  await expect(first).toHaveText("q219");
  await page.keyboard.press("j");
  await page.keyboard.press("Enter");
  await expect(page.locator("h1")).toHaveText("q219");
});

test("an exchange is made, bound, unbound and deleted", async ({ page, broker, open }) => {
  await broker.define({ queues: [{ name: "mail" }] });
  await open("exchanges");
  await press(page, "New exchange");
  await page.getByLabel("Name").fill("events");
  await page.getByLabel("Type").selectOption("topic");
  await press(page, "Create exchange");
  await press(page, "Add binding");
  await page.getByLabel("Named").fill("mail");
  await page.getByLabel("Routing key").fill("user.#");
  await press(page, "Bind");
  await expect(page.getByRole("row", { name: "mail user.#" })).toBeVisible();
  expect((await broker.api("GET", "exchanges/%2F/events")).type).toBe("topic");
  await press(page, "Delete binding");
  await confirm(page, "Delete binding");
  await expect(page.getByRole("heading", { name: "No bindings" })).toBeVisible();
  await press(page, "Delete");
  await press(page, "Delete exchange");
  await expect(page.getByRole("link", { name: "amq.topic" })).toBeVisible();
  await expect(page.getByRole("link", { name: "events" })).toHaveCount(0);
});

test("a user and a policy are made, and a taken name is refused", async ({
  page,
  broker,
  open,
}) => {
  await open("users");
  await press(page, "New user");
  await page.getByLabel("Name").fill("guest");
  await page.getByLabel("Password").fill("secret");
  await press(page, "Create user");
  await expect(page.getByRole("alert")).toHaveText("That name is taken.");
  await page.getByLabel("Name").fill("ann");
  await press(page, "Create user");
  await press(page, "Add permission");
  await page.getByLabel("Write").fill("^ann");
  await press(page, "Add");
  await expect(page.getByRole("row", { name: "/ .* ^ann .*" })).toBeVisible();

  await follow(page, "Policies");
  await press(page, "New policy");
  await page.getByLabel("Name").fill("short");
  await page.getByLabel("Pattern").fill("^tmp");
  await press(page, "+ message-ttl");
  await press(page, "Create policy");
  await expect(page.getByRole("row", { name: "short ^tmp" })).toBeVisible();
  expect((await broker.api("GET", "policies/%2F/short")).definition).toEqual({
    "message-ttl": 60000,
  });
});

test("a list can be narrowed to one virtual host", async ({ page, broker, open }) => {
  await broker.api("PUT", "vhosts/a%2Fb", {});
  await broker.api("PUT", "permissions/a%2Fb/guest", { configure: ".*", write: ".*", read: ".*" });
  await broker.api("PUT", "queues/a%2Fb/there", {});
  await broker.define({ queues: [{ name: "here" }] });
  await open("queues?sort=name");
  await expect(page.locator("td a")).toHaveText(["here", "there"]);
  await page.getByRole("combobox", { name: "Virtual host" }).selectOption("a/b");
  await expect(page.locator("td a")).toHaveText(["there"]);
  await follow(page, "Topology");
  await expect(page.locator(".node title")).toHaveText(["there"]);
});

test("the theme follows the system until it is switched", async ({ page, open }) => {
  await open("");
  await expect(page.locator("html")).toHaveCSS("color-scheme", "dark");
  await press(page, "Switch between light and dark");
  await page.reload();
  await expect(page.locator("html")).toHaveCSS("color-scheme", "light");
});
