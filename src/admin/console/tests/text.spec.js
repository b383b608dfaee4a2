// What clients send stays text.

import { expect } from "@playwright/test";
import { follow, press, test } from "./harness.js";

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
  await broker.define({ queues: [{ name: "q" }] });
  await open("queues/%2F/q?tab=redrive");
  await page.getByLabel("With headers").fill('{"id": 1, "id": 2}');
  await press(page, "Dry run");
  await expect(page.getByText("must not repeat a key")).toBeVisible();

  const sent = page.waitForRequest((it) => it.method() === "POST");
  await page.getByLabel("With headers").fill('{"id": 9007199254740993, "one": 1.0}');
  await press(page, "Dry run");
  expect((await sent).postData()).toContain('{"id":9007199254740993,"one":1.0}');
});

test("the policy refuses markup made from a string", async ({ context, broker }) => {
  const page = await context.newPage();
  const response = await page.goto(broker.http);
  expect(response?.headers()["content-security-policy"]).toMatch(
    /^default-src 'none';(?!.*unsafe)/,
  );
  const write = page.evaluate(() => document.body.insertAdjacentHTML("beforeend", "<b>bold</b>"));
  await expect(write).rejects.toThrow("TrustedHTML");
});
