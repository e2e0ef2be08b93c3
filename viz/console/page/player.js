// Opens a request, and moves the playhead. A live run writes a token only when the playhead is about to need it.

import { clamp } from "./dom.js";
import { isExport, source } from "./source.js";
import { modelOf, passDetail, set, state } from "./state.js";

const SAMPLING = ["temperature", "top_k", "top_p"];
const BUSY = {
  live: "Loading the model and reading the prompt. The first time, it may also download, compile and calibrate…",
  server: "Waiting for the server's answer…",
};

let opening = 0; // only the latest request to open may take effect

/** Resolves to whether it opened. `arrive` chooses the moment. */
export async function open(setup, arrive = () => ({ place: 0, at: 0, playing: true }), get = source.open) {
  const ticket = ++opening;
  set({ setup, playing: false, error: "", busy: BUSY[setup.source] ?? "Working it out…" });
  try {
    const scene = await get(setup);
    const changes = { token: null, layer: null, sheet: "", place: 0, at: 0, ...(await arrive(scene)) };
    if (ticket !== opening) return false;
    // The server fills in the defaults, and the user may have gone on typing meanwhile.
    if (state.setup === setup) changes.setup = scene.setup;
    set({ scene, busy: "", ...changes, playing: false });
    if (changes.playing) play();
    return true;
  } catch (error) {
    if (ticket === opening) set({ busy: "", error: error.message });
    return false;
  }
}

export const atTheEnd = (scene) => ({ place: Math.max(scene.passes.length - 1, 0), at: 1 });

export const run = () => open({ ...state.setup, forced: "" });

export function loadWhatIf(changes, arrive = atTheEnd) {
  return open({ ...state.setup, source: "what-if", ...changes }, arrive);
}

export function loadPreset(preset) {
  const { defaults } = state.handbook;
  const { model, prompt, raw, tokens, trace } = state.setup;
  set({ view: preset.view, pick: "" });
  return open({ ...defaults, model, prompt, raw, tokens, trace, source: "what-if", ...preset.setup });
}

/** Write the answer again up to `position`, put another token there, and go on. */
export function branch(position, id) {
  const { script, setup } = state.scene;
  const kept = script.tokens.slice(script.prompt_tokens, position).map((token) => token.id);
  const arrive = (scene) => {
    const place = scene.passes.findIndex((pass) => pass.index === scene.script.tokens[position]?.pass);
    return { place: Math.max(place, 0), at: 1, token: position, playing: !scene.finished };
  };
  return open({ ...setup, ...sampling(), forced: [...kept, id].join(",") }, arrive);
}

const sampling = () => Object.fromEntries(SAMPLING.map((key) => [key, state.setup[key]]));

/** Whether the set-up has moved on from what is on show. Sampling is live, so it doesn't count. */
function isStale() {
  const differs = ([key, value]) => !SAMPLING.includes(key) && String(value ?? "") !== String(state.setup[key] ?? "");
  return !state.scene || (!isExport && Object.entries(state.scene.setup).some(differs));
}

export function togglePlay() {
  if (state.playing) set({ playing: false });
  else if (isStale()) run();
  else play();
}

function play() {
  const { scene } = state;
  if (!scene.passes.length) return;
  const over = scene.finished && state.place === scene.passes.length - 1 && state.at >= 1;
  set({ playing: true, error: "", ...(over && { place: 0, at: 0 }) });
  cancelAnimationFrame(frame);
  lastTick = performance.now();
  frame = requestAnimationFrame(tick);
}

let frame = 0;
let lastTick = 0;

/** How long a pass takes on the screen. The guided speed gives each phase, and in Flow each layer, time to be seen. */
function screenSeconds(pass) {
  if (state.speed !== "guided") return pass.seconds / Number(state.speed);
  const { phases, script } = state.scene;
  if (pass.phase === "load") return 1.5;
  if (state.view === "flow") return 2 * (pass.model === "mtp" ? 1 : modelOf(pass).layer_kinds.length);
  if (pass.phase === "prefill") return Math.min(6 / phases.prefill.passes, 2);
  return clamp(16 / phases.decode.passes, 0.06, script.drafted ? 0.12 : 0.25);
}

function tick(clock) {
  if (!state.playing) return;
  const { passes, finished } = state.scene;
  let { place, at } = state;
  let left = clamp((clock - lastTick) / 1000, 0, 0.25);
  lastTick = clock;
  while (left >= (1 - at) * screenSeconds(passes[place]) && place < passes.length - 1) {
    left -= (1 - at) * screenSeconds(passes[place]);
    [place, at] = [place + 1, 0];
  }
  at = Math.min(at + left / screenSeconds(passes[place]), 1);
  const last = place === passes.length - 1;
  if (last && !finished && at >= 0.5) advance(Math.ceil(0.1 / screenSeconds(passes[place])));
  passDetail(passes[place + 1]);
  set({ place, at, playing: !(last && at >= 1 && finished) });
  frame = requestAnimationFrame(tick);
}

async function advance(tokens) {
  if (state.advancing) return;
  set({ advancing: true });
  const { id } = state.scene;
  try {
    const scene = await source.advance(id, { ...sampling(), tokens });
    if (state.scene.id === id) set({ scene });
  } catch (error) {
    if (state.scene.id === id) set({ playing: false, error: error.message });
  } finally {
    set({ advancing: false });
  }
}

/** To the end of the next or the previous pass. */
export async function stepPass(direction) {
  if (!state.scene?.passes.length) return;
  const wanted = direction > 0 && state.at < 1 ? state.place : state.place + direction;
  if (wanted >= state.scene.passes.length && !state.scene.finished) await advance(1);
  set({ playing: false, place: clamp(wanted, 0, state.scene.passes.length - 1), at: wanted < 0 ? 0 : 1 });
}
