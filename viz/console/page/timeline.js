// Timeline: the request on one axis of time. Each bar opens into those that it is made of, down to a matrix's rows.

import { clamp, h, lastAtOrBefore } from "./dom.js";
import { capital, duration, percent, whole } from "./format.js";
import { blockTitle, explains, figure, heading, passTitle, swatch } from "./parts.js";
import { blockOf, moment, nearestLayer, operationAt, passDetail, seekTime, set, state } from "./state.js";
import { cssValue, palette } from "./theme.js";
import { stretches } from "./transport.js";

const LEFT = 76;
const AXIS = 24;
const LEVELS = ["phase", "pass", "layer", "operation", "rows"];
const OPENS_AT = { pass: 70, layer: 26 }; // how wide a bar must be to show what is inside it

const camera = { scene: null, from: 0, span: 1, whole: true, flight: 0 };
let targets = []; // the bars on the canvas, for clicks
let dragged = null;
let plotWidth = 1;

const hasMeasured = () => state.scene.measured !== "nothing";
const estimatedEnd = (pass) => pass.estimated_start + (pass.estimated ?? pass.seconds);
const extent = () => Math.max(state.scene.horizon ?? state.scene.seconds, estimatedEnd(state.scene.passes.at(-1)));

function look(from, span) {
  camera.span = clamp(span, Math.max(extent() * 1e-12, 2e-9), extent());
  camera.from = clamp(from, 0, extent() - camera.span);
  camera.whole = camera.span >= extent();
  set();
}

function zoom(factor, share = 0.5) {
  cancelAnimationFrame(camera.flight);
  const span = clamp(camera.span * factor, 2e-9, extent());
  look(camera.from + (camera.span - span) * share, span);
}

/** Eases the span on a log scale, and moves in step with it so that the goal stays in sight. */
function flyTo(start, seconds) {
  cancelAnimationFrame(camera.flight);
  const [goal, origin, began] = [{ from: start - 0.06 * seconds, span: 1.12 * seconds }, { ...camera }, performance.now()];
  const lasts = matchMedia("(prefers-reduced-motion)").matches ? 0 : 450;
  const frame = () => {
    const time = lasts ? Math.min((performance.now() - began) / lasts, 1) : 1;
    const eased = time * time * (3 - 2 * time);
    const span = origin.span * (goal.span / origin.span) ** eased;
    const moved = Math.abs(goal.span / origin.span - 1) > 0.01 ? (span - origin.span) / (goal.span - origin.span) : eased;
    look(origin.from + (goal.from - origin.from) * moved, span);
    if (time < 1) camera.flight = requestAnimationFrame(frame);
  };
  frame();
}

const passAt = (time, key) => lastAtOrBefore(state.scene.passes.length, (place) => state.scene.passes[place][key], time);

/** The two clocks drift apart, so when zoomed in the estimate is slid to meet the measurement in the middle. */
function estimateShift() {
  if (!hasMeasured() || camera.span > extent() / 3) return 0;
  const middle = camera.from + camera.span / 2;
  const pass = state.scene.passes[passAt(middle, "start")];
  const inside = camera.span < pass.seconds && passDetail(pass)?.operations;
  const across = (start, seconds, otherStart, otherSeconds) => otherStart + otherSeconds * clamp((middle - start) / seconds, 0, 1);
  if (!inside) return middle - across(pass.start, pass.seconds, pass.estimated_start, pass.estimated ?? pass.seconds);
  const place = lastAtOrBefore(inside.start.length, (each) => inside.start[each], middle - pass.start);
  const lasts = (inside.start[place + 1] ?? pass.seconds) - inside.start[place];
  return middle - across(pass.start + inside.start[place], lasts, pass.estimated_start + inside.estimated_start[place], inside.estimated[place]);
}

class Painter {
  constructor(canvas, { width, height, scale }) {
    const density = scale * devicePixelRatio;
    [canvas.width, canvas.height] = [Math.round(width * density), Math.round(height * density)];
    this.context = canvas.getContext("2d");
    this.context.scale(density, density);
    this.context.textBaseline = "middle";
    this.width = width;
    this.colours = { ...palette().colours, track: cssValue("--track"), rule: cssValue("--rule"), panel: cssValue("--panel") };
    this.context.font = `11px ${cssValue("--sans")}`;
  }

  x(time) {
    return LEFT + ((time - camera.from) / camera.span) * (this.width - LEFT);
  }

  box(left, top, width, height, colour, alpha = 1) {
    Object.assign(this.context, { fillStyle: colour, globalAlpha: alpha });
    this.context.fillRect(left, top, width, height);
    this.context.globalAlpha = 1;
  }

  text(label, x, y, colour = "muted", align = "left") {
    Object.assign(this.context, { fillStyle: this.colours[colour], textAlign: align });
    this.context.fillText(label, x, y);
  }

  /** The part of a stretch of time that is in sight, as [left, width]. */
  visible(start, seconds) {
    const left = Math.max(this.x(start), LEFT);
    return [left, Math.min(this.x(start + seconds), this.width) - left];
  }

  /** With the longest of `labels()` that fits. Returns its full width. */
  bar(start, seconds, { top, height }, colour, labels, target) {
    const [left, width] = this.visible(start, seconds);
    if (width <= 0) return 0;
    const drawn = width > 3 ? width - 1 : width;
    this.box(left, top, drawn, height, colour, width > 3 ? 0.3 : 0.55);
    this.box(left, top + height - 3, drawn, 3, colour);
    const label = width > 16 && labels().find((each) => this.context.measureText(each).width < width - 9);
    if (label) this.text(label, left + 4, top + height / 2 - 1, "ink");
    if (target) targets.push({ left, width, top, height, ...target });
    return this.x(start + seconds) - this.x(start);
  }
}

function paintAxis(painter, height) {
  const rough = camera.span / (plotWidth / 110);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(camera.from / step);
  const relative = camera.from > 100 * step; // the times would need more digits than a label has
  painter.text(relative ? `${duration(first * step, 5)} +` : "time", LEFT - 8, 9, "muted", "right");
  for (let tick = first; tick * step < camera.from + camera.span; tick += 1) {
    const x = painter.x(tick * step);
    painter.box(x, 2, 1, height, painter.colours.rule);
    if (x < painter.width - 50) painter.text(duration((relative ? tick - first : tick) * step, 4), x + 4, 9);
  }
}

function paintRows(painter, start, seconds, count, row, colour, target) {
  const width = (painter.x(start + seconds) - painter.x(start)) / count;
  if (width < 4) return painter.bar(start, seconds, row, colour, () => [`${whole(count)} rows`], target);
  const each = seconds / count;
  const last = Math.min(Math.ceil((camera.from + camera.span - start) / each), count);
  for (let place = Math.max(Math.floor((camera.from - start) / each), 0); place < last; place += 1) {
    painter.bar(start + place * each, each, row, colour, () => [`row ${whole(place)}`, whole(place)], target);
  }
  return width;
}

/** One clock's bars. Returns the finest slices in sight, for the strips. */
function paintTrack(painter, estimated, rows, shift) {
  const { passes, measured } = state.scene;
  const { phases, kinds } = palette();
  const [startKey, secondsKey] = estimated ? ["estimated_start", "estimated"] : ["start", "seconds"];
  const phaseColour = (phase) => phases[phase] ?? painter.colours.grey;
  const reached = new Set();
  const slices = [];
  for (const { phase, first, last } of stretches(passes).filter((each) => each.first[secondsKey] !== null)) {
    const seconds = last[startKey] + last[secondsKey] - first[startKey];
    const labels = () => [`${capital(phase)} · ${duration(seconds)}`, capital(phase)];
    painter.bar(first[startKey] + shift, seconds, rows.phase, phaseColour(phase), labels, { pick: phase, start: first.start, seconds: last.start + last.seconds - first.start });
  }
  for (const pass of passes.slice(passAt(camera.from - shift, startKey), passAt(camera.from + camera.span - shift, startKey) + 1)) {
    if (pass.phase === "load") continue;
    const start = pass[startKey] + shift;
    const aim = (pick, offset, seconds) => ({ pick, start: pass.start + offset, seconds });
    const labels = () => [`${passTitle(pass)} · ${duration(pass[secondsKey])}`, passTitle(pass), pass.phase, whole(pass.tokens)].slice(0, pass.tokens > 1 ? 4 : 3);
    const width = painter.bar(start, pass[secondsKey], rows.pass, phaseColour(pass.phase), labels, aim("pass", 0, pass.seconds));
    const inside = width > OPENS_AT.pass && (estimated || measured === "operations") && passDetail(pass);
    if (!inside?.blocks) {
      slices.push([start, pass[secondsKey], pass]);
      continue;
    }
    const column = inside.operations;
    for (const block of inside.blocks) {
      reached.add("layer");
      const named = () => [`${blockTitle(block)} · ${duration(block[secondsKey])}`, blockTitle(block), ...(block.layer >= 0 ? [String(block.layer)] : [])];
      const colour = kinds[{ D: "delta_rule", in: "embedding", out: "projection" }[block.kind] ?? "attention"];
      const target = aim(block.layer >= 0 ? `layer:${block.layer}` : `op:-1:${block.kind === "in" ? "token_embd" : "output"}`, block.start, block.seconds);
      if (painter.bar(start + block[startKey], block[secondsKey], rows.layer, colour, named, target) < OPENS_AT.layer) {
        slices.push([start + block[startKey], block[secondsKey], block]);
        continue;
      }
      reached.add("operation").add("rows");
      for (let place = block.first; place < block.end; place += 1) {
        const [name, from, seconds] = [column.name[place], start + column[startKey][place], column[secondsKey][place]];
        const kindColour = kinds[state.handbook.operations[name].kind];
        const operation = aim(`op:${block.layer}:${name}`, column.start[place], column.seconds[place]);
        const wide = painter.bar(from, seconds, rows.operation, kindColour, () => [`${name} · ${duration(seconds)}`, name], operation);
        if (wide > 8 && column.matrix_rows[place]) paintRows(painter, from, seconds, column.matrix_rows[place], rows.rows, kindColour, operation);
        slices.push([from, seconds, { bandwidth_share: column.bandwidth_share[place], compute_share: column.compute_share[place] }]);
      }
    }
  }
  const closed = LEVELS.slice(2).find((level) => !reached.has(level));
  const hint = estimated || measured === "operations" ? `Zoom in to see each ${closed}` : "A server doesn't say what happens inside a pass";
  if (closed) painter.text(hint, (LEFT + painter.width) / 2, rows[closed].top + rows[closed].height / 2, "muted", "center");
  return slices;
}

function paintStrip(painter, slices, key, label, colour, top, height) {
  painter.box(LEFT, top, painter.width - LEFT, height, painter.colours.track, 0.6);
  painter.text(label, LEFT - 8, top + height / 2 - 7, "ink", "right");
  painter.text(`0–${percent(1)}`, LEFT - 8, top + height / 2 + 7, "muted", "right");
  const { context } = painter;
  context.beginPath();
  for (const [start, seconds, figures] of slices) {
    const [left, width] = painter.visible(start, seconds);
    const tall = height * Math.min(figures[key], 1);
    if (width > 0) context.rect(left, top + height - tall, width, tall);
  }
  context.fillStyle = painter.colours[colour];
  context.fill();
  targets.push({ left: LEFT, width: painter.width - LEFT, top, height, pick: colour });
}

function paint(canvas, size) {
  const painter = new Painter(canvas, size);
  const { machine } = state.scene;
  const tracks = hasMeasured() ? ["Measured", "Estimated"] : ["Estimated"];
  const strip = clamp(size.height * (hasMeasured() ? 0.085 : 0.15), 32, 110);
  const pitch = Math.min((size.height - AXIS - 2 * (strip + 6) - 26 - tracks.length * 26) / (tracks.length * LEVELS.length), 64);
  const shift = estimateShift();
  [targets, plotWidth] = [[], size.width - LEFT];
  paintAxis(painter, size.height);
  const caption = (title, remark, y) => {
    painter.box(0, y - 8, painter.context.measureText(remark).width + LEFT + 8, 16, painter.colours.panel);
    painter.text(title, LEFT - 8, y, "ink", "right");
    painter.text(remark, LEFT, y);
  };
  let top = AXIS;
  const slices = tracks.map((track) => {
    const remark = track === "Measured" ? "by the clock; a matrix's rows are even shares of its time" : shift ? "slid to meet the measurement in the middle" : machine.basis.replace(/^estimated /, "");
    caption(track, remark, top + 12);
    top += 26;
    const rows = {};
    for (const level of LEVELS) {
      rows[level] = { top, height: pitch - 3 };
      painter.box(LEFT, top, plotWidth, pitch - 3, painter.colours.track, 0.45);
      painter.text(level, LEFT - 8, top + pitch / 2 - 1, "muted", "right");
      top += pitch;
    }
    return paintTrack(painter, track === "Estimated", rows, track === "Estimated" ? shift : 0);
  });
  caption("In use", `of the most that the machine reaches, over the ${tracks[0].toLowerCase()} times`, top + 13);
  paintStrip(painter, slices[0], "bandwidth_share", "bandwidth", "memory", top + 26, strip);
  paintStrip(painter, slices[0], "compute_share", "compute", "compute", top + 32 + strip, strip);
  const playhead = painter.x(moment().time);
  if (playhead >= LEFT) painter.box(Math.min(playhead, size.width - 1.5), 18, 1.5, size.height, painter.colours.ink);
  canvas.dataset.span = camera.span;
}

function pointer(size) {
  const place = (event) => [event.offsetX / size.scale, event.offsetY / size.scale];
  const under = (event) => {
    const [x, y] = place(event);
    return targets.findLast((each) => x >= each.left && x <= each.left + Math.max(each.width, 1) && y >= each.top && y <= each.top + each.height);
  };
  return {
    onwheel(event) {
      event.preventDefault();
      const pixels = event.deltaMode ? 30 : 1;
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) look(camera.from + (event.deltaX * pixels * camera.span) / plotWidth, camera.span);
      else zoom(Math.exp(clamp(event.deltaY * pixels, -240, 240) * 0.004), clamp((place(event)[0] - LEFT) / plotWidth, 0, 1));
    },
    onpointerdown(event) {
      dragged = { x: place(event)[0], from: camera.from, moved: false };
      event.target.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      if (!dragged || !event.buttons) return;
      const moved = place(event)[0] - dragged.x;
      dragged.moved ||= Math.abs(moved) > 3;
      if (dragged.moved) look(dragged.from - (moved * camera.span) / plotWidth, camera.span);
    },
    onclick(event) {
      const target = !dragged?.moved && under(event);
      if (!target) return;
      set({ pick: target.pick, playing: false });
      if (target.seconds) seekTime(target.start + target.seconds / 2);
    },
    ondblclick(event) {
      const target = under(event);
      if (target?.seconds) flyTo(target.start, target.seconds);
    },
    onkeydown(event) {
      const factor = { "+": 0.5, "=": 0.5, ArrowUp: 0.5, "-": 2, ArrowDown: 2 }[event.key];
      if (!factor || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      zoom(factor, clamp((moment().time - camera.from) / camera.span, 0, 1));
    },
  };
}

/** A button for each scale at the playhead, with how long one such thing takes. */
function scales(now) {
  const { pass, inside } = now;
  const button = (name, start, seconds, shown = seconds, pick = "") => {
    const onclick = () => {
      flyTo(start, seconds);
      if (pick) set({ pick, playing: false });
      if (pick && (now.time < start || now.time > start + seconds)) seekTime(start + seconds / 2);
    };
    return h("button", { onclick, "data-scale": name.toLowerCase() }, name, h("span.note", figure(`scale.${name.toLowerCase()}`, duration(shown))));
  };
  const buttons = [button("Request", 0, extent(), state.scene.seconds), button({ load: "Load", prefill: "Chunk" }[pass.phase] ?? "Pass", pass.start, pass.seconds, pass.seconds, "pass")];
  if (!now.block) return buttons;
  const layer = nearestLayer(now);
  const { matrix_rows } = inside.operations;
  const product = [now.operation.place, matrix_rows.findIndex((count, place) => count && place > now.operation.place), matrix_rows.findLastIndex(Boolean)].find((place) => matrix_rows[place]);
  const pickOf = ({ place, name }) => `op:${blockOf(inside, place).layer}:${name}`;
  const rows = product !== undefined && operationAt(inside, product);
  return [
    buttons,
    button("Layer", pass.start + layer.start, layer.seconds, layer.seconds, `layer:${layer.layer}`),
    button("Operation", pass.start + now.operation.start, now.operation.seconds, now.operation.seconds, pickOf(now.operation)),
    rows && button("Row", pass.start + rows.start + rows.seconds / 2, Math.min(10 * rows.row_seconds, rows.seconds / 2), rows.row_seconds, pickOf(rows)),
  ];
}

function draw({ width, height, scale }) {
  const now = moment();
  if (camera.scene !== state.scene.id) Object.assign(camera, { scene: state.scene.id, whole: true });
  if (camera.whole) Object.assign(camera, { from: 0, span: extent() });
  else if (state.playing) camera.from = clamp(now.time - camera.span / 2, 0, extent() - camera.span);
  const size = { width, height: Math.max(height - 76, 380), scale };
  const key = ([group, colour]) => h("span", h("i.swatch", { style: `--colour: ${colour}` }), group);
  const label = "The timeline. Scroll or press plus and minus to zoom, and drag to move.";
  return [
    heading("The request, to any depth", "Scroll to zoom, drag to move.", h("div.segments.scales", scales(now))),
    h("canvas", { ...pointer(size), tabindex: 0, role: "img", "aria-label": label, style: `height: ${size.height * scale}px`, after: (canvas) => paint(canvas, size) }),
    h("p.note.legend", Object.entries(palette().groups).map(key), h("span", explains("basis"), swatch("ink", "line"), "playhead")),
  ];
}

/** The arrow keys move the playhead by a share of what is in sight. */
function step(direction) {
  set({ playing: false });
  seekTime(moment().time + (direction * camera.span) / 20);
  const { time } = moment();
  if (time < camera.from || time > camera.from + camera.span) look(time - camera.span / 2, camera.span);
}

export const timeline = { title: "Timeline", draw, step };
