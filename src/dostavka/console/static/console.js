// Conveniences only: every page and form works without this file.
"use strict";

const REFRESH = 4000;
const THEME = "dostavka-theme";
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

try {
  root.dataset.theme = localStorage.getItem(THEME) ?? "";
} catch {} // storage may be turned off

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function enableButtons() {
  const none = !document.querySelector("input[name=selected]:checked");
  for (const button of all("[data-needs-selection]")) button.disabled = none;
}

// Never replace what is being selected or reached by keyboard, or a button that the pointer is closing in on.
let pointerMoved = 0;
addEventListener("pointermove", (event) => {
  if (event.movementX || event.movementY) pointerMoved = Date.now();
});
const inUse = () =>
  !getSelection().isCollapsed ||
  document.querySelector("#page :focus-visible, #page select:focus") ||
  (Date.now() - pointerMoved < REFRESH && document.querySelector("#page button:hover"));

function clearPage() {
  document.title = "Signed out · Dostavka";
  delete document.body.dataset.session;
  document.body.innerHTML = `
    <main><section class="card narrow empty">
      <h2>You are signed out</h2><p>This page has been cleared.</p><button id="reload">Sign in again</button>
    </section></main>`;
}

// An operator who signs out in another tab must not leave messages on show in this one.
async function checkSession() {
  const address = document.body.dataset.session;
  if (!address || document.hidden) return;
  try {
    const response = await fetch(address, { redirect: "manual", signal: AbortSignal.timeout(REFRESH) });
    const isServerTrouble = response.status >= 500 || response.status === 429;
    if (response.status !== 204 && !isServerTrouble) clearPage();
  } catch {} // the console cannot be reached, which says nothing of the session
}

async function refresh() {
  const live = document.getElementById("live");
  if (!live) return; // the page has been cleared
  const say = (text, state) => Object.assign(live, { textContent: text, className: `live ${state}` });
  if (inUse()) say("Not updating", "resting");
  else if (!document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(60000) });
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!fresh.getElementById("sections")) throw new Error(response.statusText);
      if (!inUse()) {
        const finished = response.ok && !fresh.getElementById("live");
        replacePage(fresh);
        if (finished) return live.remove();
        say("Live", "");
      }
    } catch {
      say("Out of date", "stale");
    }
  }
  setTimeout(refresh, REFRESH);
}

function replacePage(fresh) {
  for (const old of all("details[id]")) fresh.getElementById(old.id)?.toggleAttribute("open", old.open);
  const scrolling = "#page .scroll, #page pre, #sections";
  const places = all(scrolling).map((box) => [box.scrollLeft, box.scrollTop]);
  for (const id of ["page", "sections"]) document.getElementById(id).replaceWith(fresh.getElementById(id));
  all(scrolling).forEach((box, index) => box.scrollTo(...(places[index] ?? [0, 0])));
}

document.addEventListener("click", (event) => {
  if (event.target.closest("#theme")) switchTheme();
  if (event.target.closest("#reload")) location.reload();
});

document.addEventListener("change", (event) => {
  if (event.target.id === "select-all") for (const box of all("input[name=selected]")) box.checked = event.target.checked;
  enableButtons();
  event.target.closest("[data-submit-on-change]")?.requestSubmit();
});

// A browser may copy a no-break space as a plain one, and a key that is pasted must be the very same key.
document.addEventListener("copy", (event) => {
  const text = getSelection().toString();
  if (!text.includes("\u00a0")) return;
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("input[name=q]")?.focus();
});

addEventListener("pageshow", (event) => {
  enableButtons();
  if (event.persisted) checkSession();
});
document.addEventListener("visibilitychange", checkSession);
setInterval(checkSession, REFRESH);

document.addEventListener("DOMContentLoaded", () => {
  const notices = document.getElementById("notices");
  if (notices) history.replaceState(null, "", notices.dataset.address); // a reload must not report it again
  if (document.getElementById("live")) setTimeout(refresh, notices ? 700 : REFRESH);
});
