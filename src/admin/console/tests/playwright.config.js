// Runs the tests in the Chromium that is installed, rather than in one that Playwright downloads.

import { execSync } from "node:child_process";
import { defineConfig } from "@playwright/test";

const executablePath = process.env.CHROMIUM ?? execSync("command -v chromium").toString().trim();

export default defineConfig({
  outputDir: "../../../../target/console",
  reporter: "list",
  workers: 1,
  forbidOnly: true,
  // These only end a test that hangs. No test depends on how long anything takes.
  timeout: 300_000,
  expect: { timeout: 60_000 },
  use: {
    screenshot: "only-on-failure",
    launchOptions: { executablePath, chromiumSandbox: process.getuid?.() !== 0 },
  },
});
