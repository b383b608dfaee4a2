// Logging in and out.

import { expect } from "@playwright/test";
import { logIn, press, test } from "./harness.js";

test("a shared link opens after the login, and logging out ends the token", async ({
  page,
  broker,
}) => {
  await broker.api("PUT", "users/zoë", { password: "pâss:word", tags: "management" });
  await page.goto(`${broker.http}/#/queues`);
  await logIn(page, "zoë", "wrong");
  await expect(page.getByRole("alert")).toContainText("invalid credentials");
  await logIn(page, "zoë", "pâss:word");
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();
  await expect(page.getByRole("link", { name: "Users" })).toHaveCount(0);
  await page.reload();
  await expect(page.getByRole("heading", { name: "No queues" })).toBeVisible();

  const kept = await page.evaluate(() => Object.values({ ...localStorage, ...sessionStorage }));
  expect(kept).toEqual([expect.stringMatching(/^[\w-]{43}$/)]);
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
  expect(await status("GET", "whoami")).toBe(401);
});

test("a new password ends the sessions of the old one", async ({ page, broker }) => {
  await broker.api("PUT", "users/ann", { password: "ann", tags: "management" });
  await page.goto(`${broker.http}/#/users`);
  await logIn(page, "ann");
  await expect(page.getByRole("heading", { name: "Not allowed" })).toBeVisible();
  await broker.api("PUT", "users/ann", { password: "new" });
  await expect(page.getByText("Your session has ended")).toBeVisible();
});

test("a broker that stops answering is reported", async ({ page, broker, open }) => {
  await open("");
  await expect(page.getByRole("group", { name: "Core 1" })).toContainText(/\d+% busy/);
  await broker.stop();
  await expect(page.getByText("this page is out of date")).toBeVisible();
});
