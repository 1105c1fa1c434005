"use strict";
// Keeps a page up to date. It never removes a row, changes a question or touches a form's fields.

const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const here = document.body.dataset;
const loaded = Date.now();

function notify(text, label) {
  const link = Object.assign(document.createElement("a"), { href: here.address, textContent: label });
  byId("notice").replaceChildren(...(text ? [text] : []), ...(label ? [link] : []));
}

// Counts by the store's clock, because this device's clock may be wrong.
function countDown() {
  const now = Number(here.now) + (Date.now() - loaded) / 1000;
  for (const time of document.querySelectorAll("[data-expires]")) {
    const left = Math.floor(time.dataset.expires - now);
    const parts = [[left / 86400, "d"], [left / 3600 % 24, "h"], [left / 60 % 60, "m"], [left % 60, "s"]]
      .map(([count, unit]) => Math.floor(count) + unit);
    const first = parts.findIndex((part) => parseInt(part));
    time.textContent = time.closest(".gone") ? "no longer waiting"
      : left > 0 ? `${parts.slice(first, first + 2).join(" ")} left` : "expired";
  }
}

// Returns whether there is still something to follow.
function followQuestion(fresh) {
  const shown = byId("question").dataset;
  const now = fresh.getElementById("question")?.dataset;
  if (now?.shown === shown.shown) {
    notify(now.progress === shown.progress ? "" : now.progress);
    return true;
  }
  const untouched = [...document.querySelectorAll("[name=reason]")].every((field) => !field.value);
  if (!now && "mine" in shown && untouched) location.replace(here.address);
  for (const button of document.querySelectorAll("[data-answer] button")) button.disabled = true;
  notify(...(now ? ["This request has changed.", "Look again"]
    : ["This request is no longer open.", "See what became of it"]));
  return false;
}

function merge(fresh) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const now = fresh.getElementById(part.id);
    part.classList.toggle("gone", !now);
    if (!now || part.isEqualNode(now)) continue;
    // Change the element in place, so that it keeps the keyboard's focus.
    part.replaceChildren(...now.cloneNode(true).childNodes);
    for (const name of ["href", "aria-disabled"]) {
      if (now.hasAttribute(name)) part.setAttribute(name, now.getAttribute(name));
      else part.removeAttribute(name);
    }
  }
  for (const list of document.querySelectorAll("[data-list]")) {
    // Nobody is pointing at a hidden tab, so its settled rows can be removed.
    if (document.hidden) list.querySelectorAll(".gone").forEach((row) => row.remove());
    list.append(...[...fresh.getElementById(list.id).children].filter((row) => !byId(row.id)));
  }
  document.title = fresh.title;
  countDown();
}

function update(fresh) {
  here.version = fresh.body.dataset.version;
  if (byId("question")) return followQuestion(fresh);
  if (fresh.getElementById("question")) {
    notify("This call needs an answer again.", "Look at it");
    return false;
  }
  merge(fresh);
  return Boolean(here.version);
}

const shown = () => new Promise((resolve) =>
  document.addEventListener("visibilitychange", resolve, { once: true }));

async function follow() {
  for (let failed = false; ; await sleep(failed ? 3000 : 500)) {
    // A browser has six connections for a site, so hidden tabs must not hold them.
    if (document.hidden) await Promise.race([shown(), sleep(15000)]);
    const leaving = new AbortController();
    document.addEventListener("visibilitychange", () => leaving.abort(), { signal: leaving.signal });
    try {
      const headers = document.hidden ? {} : { "x-seen": here.version };
      const response = await fetch(here.address, { headers, signal: leaving.signal });
      if (response.status === 401) return notify("You are signed out.", "Sign in");
      if (response.status === 404) return notify("This call is no longer yours to see.");
      if (!response.ok) throw new Error(response.statusText);
      if (failed) notify("");
      failed = false;
      if (response.status === 200 &&
        !update(new DOMParser().parseFromString(await response.text(), "text/html"))) return;
    } catch {
      failed = !leaving.signal.aborted;
      if (failed) notify("The gateway can't be reached, so this page may be out of date.");
    } finally {
      leaving.abort();
    }
  }
}

// Over plain HTTP a sign-in has a path of its own. Local storage keeps that path private to our port.
function findTheWayHome() {
  const home = localStorage.getItem("home");
  if (here.home) localStorage.setItem("home", here.home);
  else if (byId("sign-in") && home) {
    localStorage.removeItem("home");
    if (!document.querySelector(".fault") && home.includes("~")) {
      location.replace(home + byId("sign-in").elements.next.value);
    }
  }
}

// Ignore a double click, whose second answer would be refused as too late.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!("answer" in form.dataset)) return;
  if (Date.now() - form.dataset.sent < 3000) event.preventDefault();
  else form.dataset.sent = Date.now();
});
if (here.now) {
  countDown();
  setInterval(countDown, 1000);
}
if (here.version) follow();
findTheWayHome();
