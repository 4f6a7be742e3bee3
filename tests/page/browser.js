// Chromium, and a tab that notes all that the page must never do.

import { PATIENCE_MS } from "./lab.js";
import { chromium } from "./packages.js";

export const launch = () => chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic"] });

/** `faults` gathers exceptions, console errors, and requests that leave `url` or carry the token in theirs. */
export async function openTab(browser, url, token, options = {}) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 900 }, locale: "en-US", ...options });
  context.setDefaultTimeout(PATIENCE_MS);
  const faults = [];
  context.on("weberror", (error) => faults.push(`exception: ${error.error().stack}`));
  context.on("console", (message) => message.type() === "error" && faults.push(`console: ${message.text()}`));
  context.on("request", (request) => {
    if (!request.url().startsWith(url) || request.url().includes(token)) faults.push(`request: ${request.url()}`);
  });
  const page = await context.newPage();
  await page.goto(url);
  return { page, faults };
}

export async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
}
