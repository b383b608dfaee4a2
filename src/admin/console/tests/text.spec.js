// What clients send stays text.

import { expect } from "@playwright/test";
import { binding, dyingTo, expectText, follow, press, stat, test } from "./harness.js";

const MARKUP = `"'><img src=x id=planted><script>alert(1)</script>&amp;/#?%`;

test("a queue and a message full of markup stay text", async ({ page, broker, open }) => {
  await broker.define({
    queues: [{ name: MARKUP, arguments: { [MARKUP]: MARKUP } }],
    bindings: [
      { source: "amq.topic", destination: MARKUP, destination_type: "queue", routing_key: MARKUP },
    ],
  });
  await broker.publish(MARKUP, MARKUP, {
    content_type: "text/html",
    headers: { [MARKUP]: MARKUP },
  });
  /** @param {string} selector */
  async function isText(selector, text = MARKUP) {
    await expect(page.locator(selector).first()).toHaveText(text);
    await expect(page.locator("body img, body script, #planted")).toHaveCount(0);
  }
  await open("queues");
  await isText("td a");
  await follow(page, MARKUP);
  await isText("h1");
  await follow(page, "Browse");
  await page.locator("summary").click();
  await isText("pre");
  await isText("dl:last-of-type dt");
  await isText("dl:last-of-type dd", JSON.stringify(MARKUP));
  await press(page, "Delete");
  await isText("dialog .subject");
  await press(page, "Cancel");
  await follow(page, "Show in topology");
  await isText(".node.queue title");
});

test("a binary body is shown in hex, and hidden characters are spelt out", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({ queues: [{ name: "raw" }] });
  await broker.publish("raw", Buffer.from([0xff, 0, 0x3c, 0x62, 0x3e]));
  await broker.publish("raw", "abc\u202etxt\x1b");
  await open("queues/%2F/raw?tab=browse");
  await expect(page.locator(".preview")).toHaveText(["binary", "abc\\u202etxt\\u001b"]);
  await page.locator("summary").first().click();
  await expect(page.locator("pre")).toHaveText("0000 ff 00 3c 62 3e ..<b>");
});

test("typed headers are sent with their digits, or refused", async ({ page, broker, open }) => {
  await broker.define({ queues: [{ name: "q" }, { name: "work", arguments: dyingTo("q") }] });
  const client = await broker.client();
  // JavaScript has one number for all of these.
  for (const value of [9007199254740993n, 9007199254740992n, 9007199254740992n]) {
    client.sendToQueue("work", Buffer.from(""), { headers: { id: { "!": "long", value } } });
  }
  await client.waitForConfirms();
  await broker.take("work", 3, "reject_requeue_false");
  await open("queues/%2F/q?tab=redrive");
  await expect(stat(page, "Ready")).toHaveText("3");
  await page.getByLabel("With headers").fill('{"id": 1, "id": 2}');
  await press(page, "Dry run");
  await expect(page.getByText("must not repeat a key")).toBeVisible();

  await page.getByLabel("With headers").fill('{"id": 9007199254740993}');
  await press(page, "Dry run");
  await expect(stat(page, "Matched")).toHaveText("1");
});

test("64-bit, decimal and float headers keep their digits and their types", async ({
  page,
  broker,
  open,
}) => {
  await broker.define({
    queues: [{ name: "whole" }, { name: "float" }],
    bindings: [binding("amq.headers", "whole", "", { arguments: { n: 5 } })],
  });
  const client = await broker.client();
  const headers = {
    id: { "!": "long", value: 9223372036854775807n },
    price: { "!": "decimal", value: { places: 2, digits: 1999 } },
    n: { "!": "double", value: 5 },
  };
  client.sendToQueue("whole", Buffer.from(""), { headers, timestamp: 1_700_000_000 });
  await client.waitForConfirms();
  await open("queues/%2F/whole?tab=browse");
  await page.locator("summary").click();
  await expect(page.locator("dl:last-of-type dd")).toHaveText([
    "9223372036854775807",
    "5.0",
    "19.99",
  ]);
  await expectText(page, /timestamp1[45] Nov 2023/);

  await open("queues/%2F/float?tab=bindings");
  await press(page, "Add binding");
  await page.getByLabel("From exchange").fill("amq.headers");
  await page.getByLabel("Arguments").fill('{"n": 5.0}');
  await press(page, "Bind");
  await expectText(page, "n: 5.0");
  await open(`exchanges/%2F/amq.headers?tab=explain-a-route&explain=true&headers={"n":5.0}`);
  await expect(page.getByRole("list", { name: "Queues reached" })).toHaveText("float");
});

test("the policy refuses markup made from a string", async ({ context, broker }) => {
  const page = await context.newPage();
  const response = await page.goto(broker.http);
  expect(response?.headers()["content-security-policy"]).toMatch(
    /^default-src 'none';(?!.*unsafe)/,
  );
  const write = page.evaluate(() => document.body.insertAdjacentHTML("beforeend", "<b>bold</b>"));
  await expect(write).rejects.toThrow(/TrustedHTML|Sink type mismatch/);
});
