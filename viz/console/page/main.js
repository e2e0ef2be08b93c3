// Starts the page, lays out the panels around the views, and handles the keys.

import { readAddress, writeAddress } from "./address.js";
import { closeUp } from "./close-up.js";
import { h, patch } from "./dom.js";
import { fits } from "./fits.js";
import { flow } from "./flow.js";
import { inspector } from "./inspector.js";
import { memory } from "./memory.js";
import { model } from "./model.js";
import { monitor } from "./monitor.js";
import { note } from "./parts.js";
import { stepPass, togglePlay } from "./player.js";
import { setupPanel } from "./setup.js";
import { isExport, source } from "./source.js";
import { onChange, set, state } from "./state.js";
import { system } from "./system.js";
import { useTheme } from "./theme.js";
import { timeline } from "./timeline.js";
import { tokens } from "./tokens.js";
import { transport } from "./transport.js";
import { cannotRun, welcome } from "./welcome.js";

const VIEWS = { system, model, memory, tokens, flow, timeline, fits };
const BASE_FONT = 13; // drawings are measured in pixels at this size, and grow with the text
const part = (id) => document.getElementById(id);

function header() {
  const tab = ([id, view], place) =>
    h(
      "button",
      { role: "tab", "aria-selected": String(id === state.view), title: `Key ${place + 1}`, onclick: () => show(id) },
      view.title,
    );
  const { scene, showSetup, dark } = state;
  const logo = h(
    "svg.logo",
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("path", { d: "M12 12V2a10 10 0 1 0 10 10z", fill: "var(--ink)" }),
    h("path", { d: "M14 10V7a3 3 0 0 1 3 3z", fill: "var(--compute)" }),
    h("path", { d: "M14 4.3a5.7 5.7 0 0 1 5.7 5.7", fill: "none", stroke: "var(--memory)", "stroke-width": 2.4 }),
  );
  const saving = {
    href: `api/runs/${scene?.id}/export`,
    download: "cutaway.html",
    title: "One file that opens offline",
  };
  return [
    h("h1", logo, "Cutaway"),
    h("nav", { role: "tablist", "aria-label": "Views" }, Object.entries(VIEWS).map(tab)),
    h(
      "div.controls",
      h(
        "button",
        { "aria-pressed": String(showSetup), onclick: () => set({ showSetup: !showSetup }) },
        isExport ? "About" : "Set-up",
      ),
      h("button", { onclick: () => useTheme(!dark) }, dark ? "Light" : "Dark"),
      !isExport && scene && h("a.button", saving, "Export"),
    ),
  ];
}

const show = (view) => set({ view, sheet: "" });

let onStage = "";
let opener = null; // of the close-up, to get the focus back

function drawStage() {
  const { scene } = state;
  const view = VIEWS[state.view];
  const stage = part("stage");
  const scale = parseFloat(getComputedStyle(document.documentElement).fontSize) / BASE_FONT;
  const size = { width: stage.clientWidth / scale - 36, height: stage.clientHeight / scale - 26, scale };
  let content;
  if (!scene && view !== fits) content = welcome();
  else if (scene?.problem && view !== fits) content = [cannotRun(), view === memory && view.draw(size)];
  else content = view.draw(size);
  const showing = `${state.view} ${scene?.id}`;
  // While a view waits for its data, the last picture stays, so that playing doesn't flicker.
  if (content === undefined && showing === onStage) return;
  onStage = showing;
  patch(stage, h(`div.view.${state.view}`, { key: state.view }, content ?? h("div.empty", note("Loading…"))));
}

function draw() {
  document.body.classList.toggle("no-setup", !state.showSetup);
  document.body.classList.toggle("playing", state.playing);
  patch(part("header"), header());
  patch(part("setup"), state.showSetup && setupPanel());
  const dismiss = h("button", { onclick: () => set({ error: "" }) }, "Dismiss");
  patch(
    part("notice"),
    state.error ? h("p.error", h("span", state.error), dismiss) : state.busy && h("p.busy", state.busy),
  );
  patch(part("monitor"), monitor());
  const explanation = inspector(VIEWS);
  if (explanation !== undefined) patch(part("inspector"), explanation);
  patch(part("transport"), transport());
  drawStage();
  const sheet = closeUp();
  const wasOpen = part("stage").inert;
  if (sheet && !wasOpen) opener = document.activeElement;
  patch(part("sheet"), sheet);
  part("stage").inert = Boolean(sheet);
  if (wasOpen && !sheet) opener?.focus();
  writeAddress();
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (key === "Escape") return set(state.sheet ? { sheet: "" } : { pick: "" });
  if (target.matches("input, textarea, select")) return;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if ((key === "Enter" || key === " ") && target.matches("[role=button]")) {
    target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  } else if (key === " " && !target.matches("button:not([role=tab]), a")) togglePlay();
  else if (/^[1-7]$/.test(key)) show(Object.keys(VIEWS)[key - 1]);
  else if (direction && state.scene?.passes.length && !state.sheet) (VIEWS[state.view].step ?? stepPass)(direction);
  else return;
  event.preventDefault();
}

async function start() {
  state.handbook = await source.start();
  state.setup = state.handbook.setup;
  const preference = matchMedia("(prefers-color-scheme: dark)");
  preference.addEventListener("change", () => useTheme(preference.matches));
  onChange(draw);
  useTheme(preference.matches);
  set({ showSetup: innerWidth >= 1100 });
  new ResizeObserver(() => set()).observe(part("stage"));
  addEventListener("keydown", onKey);
  addEventListener("hashchange", () => readAddress(Object.keys(VIEWS)));
  set({ busy: "Opening…" });
  await readAddress(Object.keys(VIEWS));
  if (state.busy === "Opening…") set({ busy: "" });
}

start().catch((error) => patch(part("notice"), h("p.error", error.message)));
