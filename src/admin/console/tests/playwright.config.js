// Runs the tests in the browsers that are installed, rather than in ones that Playwright downloads.
//
// A stock Firefox is driven by WebDriver BiDi. From 1.65 on, Playwright needs a command of that which
// Firefox 153 lacks (`emulation.setMediaFeaturesOverride`).

import { execSync } from "node:child_process";
import { join } from "node:path";
import { defineConfig } from "@playwright/test";

/** @type {(variable: string, command: string) => string} */
const installed = (variable, command) =>
  process.env[variable] ?? execSync(`command -v ${command} || echo ${command}`).toString().trim();

/** Playwright is not told of a download in Firefox, so a test looks for its file here. */
export const downloadsPath = join(import.meta.dirname, "../../../../target/console-downloads");

export default defineConfig({
  outputDir: "../../../../target/console",
  reporter: "list",
  // Most of a test's time is spent waiting for the next refresh.
  workers: 3,
  fullyParallel: true,
  forbidOnly: true,
  // These only end a test that hangs. No test depends on how long anything takes.
  timeout: 300_000,
  expect: { timeout: 60_000 },
  use: { screenshot: "only-on-failure", ignoreHTTPSErrors: true },
  // Both have a dark system theme.
  projects: [
    {
      name: "chromium",
      use: {
        colorScheme: "dark",
        launchOptions: {
          downloadsPath,
          executablePath: installed("CHROMIUM", "chromium"),
          chromiumSandbox: process.getuid?.() !== 0,
        },
      },
    },
    {
      name: "firefox",
      use: {
        browserName: "firefox",
        channel: "moz-firefox",
        launchOptions: {
          downloadsPath,
          executablePath: installed("FIREFOX", "firefox-esr"),
          firefoxUserPrefs: { "layout.css.prefers-color-scheme.content-override": 0 },
        },
      },
    },
  ],
});
