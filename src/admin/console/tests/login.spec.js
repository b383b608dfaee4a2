// Logging in and out.

import { execFileSync } from "node:child_process";
import { expect } from "@playwright/test";
import { expectText, logIn, press, test } from "./harness.js";

test("a shared link opens after the login, and logging out ends the token", async ({
  page,
  broker,
}) => {
  await broker.api("PUT", "users/zoë", { password: "pâss:word", tags: "management" });
  await page.goto(`${broker.http}/#/queues`);
  await logIn(page, "zoë", "wrong");
  await expect(page.getByRole("alert")).toContainText("The username or the password is wrong.");
  await logIn(page, "zoë", "pâss:word");
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();
  await expect(page.getByRole("link", { name: "Users" })).toHaveCount(0);
  await page.reload();
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();

  const kept = await page.evaluate(() => Object.values({ ...localStorage, ...sessionStorage }));
  expect(kept).toEqual([expect.stringMatching(/^[\w-]{51}$/)]);
  /** @type {(method: string, path: string) => Promise<number>} */
  const status = async (method, path) => {
    const headers = { authorization: `Bearer ${kept[0]}` };
    return (await fetch(`${broker.http}/api/${path}`, { method, headers })).status;
  };
  expect(await status("GET", "whoami")).toBe(200);
  expect(await status("GET", "users"), "a token has only its user's rights").toBe(401);
  expect(await status("POST", "session"), "a token cannot prolong itself").toBe(400);
  await press(page, "Log out");
  await expect(page.getByLabel("Username")).toBeVisible();
  await expect.poll(() => status("GET", "whoami")).toBe(401);
});

test("a session that has ended says why", async ({ page, broker, open }) => {
  const ann = { password: "ann", tags: "management" };
  await broker.api("PUT", "users/ann", ann);
  await open("users", "ann");
  await expectText(page, "This needs a user with the tag administrator.");
  /** @type {[string, () => Promise<unknown>][]} */
  const ends = [
    ["the password has been changed", () => broker.api("PUT", "users/ann", ann)],
    ["the broker has restarted", () => broker.restart()],
    ["the user has been deleted", () => broker.api("DELETE", "users/ann")],
  ];
  for (const [at, [cause, end]] of ends.entries()) {
    if (at) await logIn(page, "ann");
    await expect(page.getByRole("button", { name: "Log out" })).toBeVisible();
    await end();
    await expectText(page, `Your session has ended, as ${cause}`);
  }
});

test("an expired login leads back to the same view", async ({ page, broker, open }) => {
  await open("exchanges?search=fanout");
  const { token } = await broker.api("POST", "session?expires_in_ms=1");
  await page.evaluate((it) => localStorage.setItem("leveret.session", it), token);
  await page.reload();
  await expectText(page, "Your session has ended, as the login has expired.");
  await logIn(page);
  await expect(page.locator("td a")).toHaveText(["amq.fanout"]);
});

test("the console works over HTTPS", async ({ page, broker }) => {
  const [key, cert] = ["key", "cert"].map((it) => `${broker.folder}.${it}`);
  const made = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=broker";
  const leaf = ["-addext", "basicConstraints=CA:FALSE", "-keyout", key, "-out", cert];
  execFileSync("openssl", [...made.split(" "), ...leaf], { stdio: "pipe" });
  await broker.restart(`--https=${broker.host}:0`, `--tls-key=${key}`, `--tls-cert=${cert}`);
  await page.goto(`${broker.https}/#/queues`);
  await logIn(page);
  await press(page, "New queue");
  await page.getByLabel("Name").fill("secure");
  await press(page, "Create queue");
  await expect(page.locator("h1")).toHaveText("secure");
  expect(page.url()).toMatch(/^https:/);
});
