// Nothing destructive surprises.

import { expect } from "@playwright/test";
import { binding, confirm, expectDialog, follow, press, test } from "./harness.js";

test("the last administrator stays, and a deleted user is not brought back", async ({
  page,
  broker,
  open,
}) => {
  await open("users/guest");
  await press(page, "Delete user…");
  await expectDialog(page, "This is the last administrator.");
  await expect(page.getByRole("button", { name: "Delete user", exact: true })).toBeDisabled();
  await press(page, "Cancel");
  await press(page, "Edit user");
  await page.getByLabel(/^administrator/).uncheck();
  await press(page, "Save");
  await expectDialog(page, "No administrator would be left");

  await open("users");
  await press(page, "New user");
  await page.getByLabel("Name").fill("a:b");
  await page.getByLabel("Password").fill("secret");
  await press(page, "Create user");
  await expectDialog(page, "cannot log in");
  await page.getByLabel("Name").fill("ann");
  await press(page, "Create user");
  await press(page, "Edit user");
  await broker.api("DELETE", "users/ann");
  await press(page, "Save");
  await expectDialog(page, "It has been deleted meanwhile.");
  expect(await broker.api("GET", "users")).toMatchObject([
    { name: "guest", tags: ["administrator"] },
  ]);
});

test("a permission is edited from what is there, and never overwritten by a new one", async ({
  page,
  broker,
  open,
}) => {
  const narrow = { configure: "", write: "^ann", read: "^ann" };
  await broker.api("PUT", "users/ann", { password: "ann", permissions: { "/": narrow } });
  await open("vhosts/%2F");
  await press(page, "Add permission");
  await page.getByLabel("User", { exact: true }).fill("ann");
  await press(page, "Add");
  await expectDialog(page, "There is such a permission already.");

  await open("users/ann");
  await press(page, "Edit");
  await expect(page.getByRole("dialog").getByRole("combobox")).toHaveCount(0);
  await page.getByLabel("Read").fill("^shared");
  await press(page, "Save");
  await expect(page.getByRole("row", { name: "/ nothing ^ann ^shared" })).toBeVisible();
});

test("a policy's targets are checked only if an edit changes them", async ({
  page,
  broker,
  open,
}) => {
  const definition = { "dead-letter-exchange": "" };
  await broker.api("PUT", "policies/%2F/retry", { pattern: "^retry", definition });
  await open("policies");
  await press(page, "Edit");
  await page.getByLabel("Definition").fill('{"dead-letter-exchange": "gone"}');
  await press(page, "Save");
  await expectDialog(page, "The dead-letter exchange “gone” does not exist.");
  await page.getByLabel("Definition").fill(JSON.stringify({ ...definition, "max-length": 5 }));
  await press(page, "Save");
  await expect(page.getByRole("row", { name: "max-length: 5" })).toBeVisible();
});

test("a policy that may drop messages first names the queues that hold them", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({ queues: ["tmp-empty", "tmp-full", "TMP"].map((name) => ({ name })) });
  for (const body of "abc") await broker.publish("tmp-full", body);
  await open("queues");
  await expect(page.getByRole("row", { name: "tmp-full classic 3" })).toBeVisible();
  await open("policies");
  await press(page, "New policy");
  await page.getByLabel("Name").fill("cap");
  await page.getByLabel("Pattern").fill("^tmp");
  await page.getByLabel("Definition").fill('{"max-length": 1}');
  await press(page, "Create policy");
  await expectDialog(page, "may apply to 2 queues. The most messages are in: tmp-full (3).");
  expect(await broker.api("GET", "policies")).toEqual([]);
  await press(page, "Apply limits");
  await expect(page.getByRole("row", { name: "max-length: 1" })).toBeVisible();
});

test("a deletion names what goes with it and what depends on it", async ({
  page,
  broker,
  open,
}) => {
  const dying = Array.from({ length: 12 }, (_, at) => ({
    name: `q${10 + at}`,
    arguments: { "x-dead-letter-exchange": "x-dead" },
  }));
  await broker.define({
    exchanges: [{ name: "x-dead", type: "headers", auto_delete: true }],
    queues: [{ name: "parked" }, ...dying],
    bindings: [binding("x-dead", "parked", "", { arguments: { tenant: "acme" } })],
  });
  await open("exchanges/%2F/x-dead");
  await press(page, "Delete");
  await expectDialog(page, /1 binding will go.*dead letters of 12 queues.*q10, q11.* and 2 more/s);
  await press(page, "Cancel");
  await press(page, "Delete binding");
  await expectDialog(page, /tenant: "acme".*also deletes 1 auto-delete exchange.*x-dead/s);
  await confirm(page, "Delete binding");
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
});

test("a queue that cannot be meant is refused in a sentence", async ({ page, broker, open }) => {
  await open("queues");
  await press(page, "New queue");
  await page.getByLabel("Type").selectOption("classic");
  for (const [name, given, refusal] of [
    ["q ", "", "The name begins or ends with a space."],
    ["q", '{"x-dead-letter-exchange": ""}', "The dead-letter exchange is empty."],
    ["q", '{"x-dead-letter-exchange": "gone"}', "The dead-letter exchange “gone” does not exist."],
    ["q", '{"x-queue-type": "stream"}', "x-queue-type names another."],
    ["q", '{"x-message-ttl": -1}', "x-message-ttl is not valid: it cannot be negative, and is -1."],
    [
      "q",
      '{"x-max-length": "5"}',
      "x-max-length is not valid: it must be a whole number, not text.",
    ],
    ["q", '{"x-max-age": "7D"}', "A classic queue does not take x-max-age."],
  ]) {
    await page.getByLabel("Name").fill(name);
    await page.getByLabel("Arguments").fill(given);
    await press(page, "Create queue");
    await expectDialog(page, refusal);
  }
  expect(await broker.api("GET", "queues")).toEqual([]);
});

test("the focus stays on its row, and a closed client is told why", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({ queues: [{ name: "q" }] });
  const [idle, chosen] = [await broker.client("idle"), await broker.client("chosen")];
  await open("publishers?sort=message_stats.publish");
  /** @type {(client: typeof idle, count: number) => void} */
  const publish = (client, count) => {
    for (let sent = 0; sent < count; sent += 1) client.sendToQueue("q", Buffer.from(""));
  };
  const names = page.locator("td:first-child a");
  publish(chosen, 1);
  publish(idle, 2);
  await expect(names).toHaveText(["chosen", "idle"]);
  await page.keyboard.press("j");
  publish(chosen, 2);
  await expect(names).toHaveText(["idle", "chosen"]);
  await page.keyboard.press("Enter");
  await expect(page.locator("h1")).toHaveText("chosen");

  await press(page, "Close");
  await expect(page.locator("dialog .subject")).toHaveText("chosen");
  await expectDialog(page, "an auto-delete queue that loses its last consumer");
  await page.getByLabel("Reason").fill("für Wartung");
  await press(page, "Close connection");
  expect(String(await chosen.closed)).toContain("für Wartung");
  await follow(page, "idle");
});
