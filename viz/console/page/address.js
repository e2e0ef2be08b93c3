// The address holds the set-up and the moment, so a link or a reload returns to the same picture.

import { clamp } from "./dom.js";
import { atTheEnd, open } from "./player.js";
import { isExport, source } from "./source.js";
import { moment, operationAt, set, state } from "./state.js";

let written = null;

export function writeAddress() {
  if (state.playing || state.busy) return;
  const { scene, handbook } = state;
  const fields = new URLSearchParams({ view: state.view });
  for (const [key, value] of Object.entries(isExport || !scene ? {} : scene.setup)) {
    if (key === "source" || value !== handbook.defaults[key]) fields.set(key, value ?? "");
  }
  if (scene?.passes.length) {
    if (!isExport && ["live", "server"].includes(scene.source)) fields.set("run", scene.id);
    fields.set("pass", scene.passes[state.place].index);
    // A run that is repeated has other timings, so the moment is named by its operation where it has one.
    const { operation, progress } = state.at > 0 && state.at < 1 ? moment() : {};
    if (operation) fields.set("op", operation.place);
    fields.set("at", Number((operation ? Math.min(progress, 0.999) : state.at).toFixed(4)));
  }
  for (const key of ["pick", "sheet", "token", "layer"]) {
    if (state[key] || state[key] === 0) fields.set(key, state[key]);
  }
  if (`#${fields}` === written) return;
  written = `#${fields}`;
  clearTimeout(pending); // browsers limit how often the address may change
  const write = () => {
    lastWrite = performance.now();
    history.replaceState(null, "", written);
  };
  if (performance.now() - lastWrite > 350) write();
  else pending = setTimeout(write, 350);
}

let pending = 0;
let lastWrite = -Infinity;

export async function readAddress(views) {
  clearTimeout(pending);
  written = null;
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const { defaults, offers, autoplay } = state.handbook;
  const number = (key) => (/^-?[\d.]+(e-\d+)?$/.test(fields[key] ?? "") ? Number(fields[key]) || 0 : null);
  const count = (key) => (number(key) === null ? null : Math.max(Math.trunc(number(key)), 0));
  if (views.includes(fields.view)) set({ view: fields.view });

  const arrive = async (scene) => {
    const place = scene.passes.findIndex((pass) => pass.index === number("pass"));
    let at = clamp(number("at") ?? 1, 0, 1);
    const inside =
      place >= 0 && "op" in fields && (await source.detail(scene.id, `pass/${number("pass")}`).catch(() => null));
    if (inside?.operations?.name[count("op")]) {
      const { start, seconds } = operationAt(inside, count("op"));
      at = (start + Math.max(at, 0.001) * seconds) / scene.passes[place].seconds;
    }
    return {
      ...(place < 0 ? atTheEnd(scene) : { place, at }),
      ...{ pick: fields.pick ?? "", sheet: fields.sheet ?? "", token: count("token"), layer: count("layer") },
    };
  };
  if (isExport) return open(state.handbook.setup, arrive);
  if (!fields.source) {
    set({ setup: state.handbook.setup });
    return autoplay && open(state.setup);
  }

  const setup = { ...defaults };
  for (const key of Object.keys(defaults).filter((each) => each in fields)) {
    setup[key] = typeof defaults[key] === "boolean" ? fields[key] === "true" : fields[key];
  }
  // A link alone never starts a download or calls on a server: for those the user presses Run.
  const isHere = (name) => offers.models.find((model) => model.id === name)?.here ?? true;
  const mayRun = setup.source !== "server" && (setup.source !== "live" || (isHere(setup.model) && isHere(setup.draft)));
  const held = fields.run && (await source.reopen(fields.run).catch(() => null));
  if (held) return open(held.setup, arrive, () => held);
  if (!mayRun) return set({ setup, scene: null });
  return open(setup, arrive, async () => {
    let scene = await source.open(setup);
    const { temperature, top_k, top_p } = setup;
    while (!scene.finished && scene.passes.at(-1).index < (number("pass") ?? Infinity)) {
      const tokens = Math.min((number("pass") ?? Infinity) - scene.passes.at(-1).index, 64);
      scene = await source.advance(scene.id, { temperature, top_k, top_p, tokens: Math.ceil(tokens) });
    }
    return scene;
  });
}
