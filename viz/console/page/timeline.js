// Timeline: the request on one axis of time. Each bar opens into those that it is made of, down to a matrix's rows.

import { clamp, h, lastAtOrBefore, range } from "./dom.js";
import { capital, duration, plural, whole } from "./format.js";
import { blockTitle, explains, figure, heading, passTitle, swatch } from "./parts.js";
import { blockOf, moment, nearestLayer, operationAt, passDetail, seekTime, set, state } from "./state.js";
import { cssValue, palette } from "./theme.js";
import { stretches } from "./transport.js";

const LEFT = 76;
const AXIS = 18;
const CAPTION = 22;
const LEVELS = ["phase", "pass", "layer", "operation", "rows"];
const OPENS_AT = { pass: 240, layer: 150, operation: 70 }; // how wide a bar must be to show what is inside it

const camera = { scene: null, from: 0, span: 1, whole: true, flight: 0 }; // `whole` until the user moves it
let targets = []; // the bars on the canvas, for clicks
let dragged = null;
let plotWidth = 1;

const hasMeasured = () => state.scene.measured !== "nothing";
const estimatedEnd = (pass) => pass.estimated_start + (pass.estimated ?? pass.seconds);
const extent = () => Math.max(state.scene.horizon ?? state.scene.seconds, estimatedEnd(state.scene.passes.at(-1)));

function look(from, span) {
  camera.span = clamp(span, Math.max(extent() * 1e-12, 2e-9), extent());
  camera.from = clamp(from, 0, extent() - camera.span);
  camera.whole = false;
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
  if (!hasMeasured() || camera.whole || camera.span > extent() / 3) return 0;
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
    this.view = camera; // or what a lens shows
    this.colours = { ...palette().colours, track: cssValue("--track"), rule: cssValue("--rule"), panel: cssValue("--panel") };
    this.context.font = `11px ${cssValue("--sans")}`;
  }

  x(time) {
    return LEFT + ((time - this.view.from) / this.view.span) * (this.width - LEFT);
  }

  box(left, top, width, height, colour, alpha = 1) {
    Object.assign(this.context, { fillStyle: colour, globalAlpha: alpha });
    this.context.fillRect(left, top, width, height);
    this.context.globalAlpha = 1;
  }

  fill(colour, alpha) {
    Object.assign(this.context, { fillStyle: colour, globalAlpha: alpha });
    this.context.fill();
    this.context.globalAlpha = 1;
  }

  /** Clears a row, and joins a stretch of the row above to its whole width. */
  funnel(start, seconds, { top, height, funnel }) {
    const [left, right] = [start, start + seconds].map((time) => clamp(this.x(time), LEFT, this.width));
    this.box(LEFT, top - 2, this.width - LEFT, height + 4, this.colours.panel);
    this.box(LEFT, top + funnel, this.width - LEFT, height - funnel, this.colours.track, 0.45);
    this.context.beginPath();
    this.context.moveTo(left - 1, top - 2);
    for (const [x, y] of [[right + 1, top - 2], [this.width, top + funnel], [LEFT, top + funnel]]) this.context.lineTo(x, y);
    this.fill(this.colours.muted, 0.2);
  }

  outline(start, seconds, { top, height }) {
    const [left, width] = this.visible(start, seconds);
    this.context.strokeStyle = this.colours.ink;
    this.context.strokeRect(left, top + 0.5, Math.max(width - 1, 1), height - 1);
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

  /** The first of the labels that fits across a box, or else up it. */
  label(labels, left, top, width, height) {
    const { context } = this;
    const fitting = (room) => labels.find((each) => context.measureText(each).width < room - (each.length > 3 ? 8 : 1));
    const [across, up] = [fitting(width), width < 130 && fitting(height)];
    if (across?.length > 3) this.text(across, left + 4, top + height / 2 + 1, "ink");
    else if (across) this.text(across, left + width / 2, top + height / 2 + 1, "ink", "center");
    else if (up) {
      context.save();
      context.translate(left + width / 2, top + height - 4);
      context.rotate(-Math.PI / 2);
      this.text(up, 0, 0, "ink");
      context.restore();
    }
  }

  /** With the longest of `labels()` that fits. Returns its full width. */
  bar(start, seconds, { top, height }, colour, labels, target) {
    const [left, width] = this.visible(start, seconds);
    if (width <= 0) return 0;
    const drawn = width > 3 ? width - 1 : width;
    this.box(left, top, drawn, height, colour, width > 3 ? 0.3 : 0.55);
    this.box(left, top + height - 3, drawn, 3, colour);
    if (width > 11) this.label(labels(), left, top, drawn, height - 3);
    if (target) targets.push({ left, width, top, height, ...target });
    return this.x(start + seconds) - this.x(start);
  }
}

function paintAxis(painter, height) {
  const rough = camera.span / (plotWidth / 110);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(camera.from / step);
  const relative = camera.from > 50 * step; // the times would need more digits than a label has
  painter.text(relative ? `${duration(first * step, 5)} +` : "time", LEFT - 8, 9, "muted", "right");
  for (let tick = first; tick * step < camera.from + camera.span; tick += 1) {
    const x = painter.x(tick * step);
    painter.box(x, 2, 1, height, painter.colours.rule);
    if (x < painter.width - 50) painter.text(duration((relative ? tick - first : tick) * step, 4), x + 4, 9);
  }
}

/** The bars of one clock, the measured or the estimated. */
class Track {
  constructor(painter, rows, estimated, shift) {
    Object.assign(this, { painter, rows, shift });
    [this.start, this.seconds] = estimated ? ["estimated_start", "estimated"] : ["start", "seconds"];
    this.opens = estimated || state.scene.measured === "operations";
    this.drawn = new Set(); // the levels that have a bar in sight
    this.slices = []; // the finest bars in sight, for the strips
  }

  /** When a block or an operation of a pass begins on this clock, and how long it lasts. */
  span(pass, part) {
    return [pass[this.start] + this.shift + (part?.[this.start] ?? 0), (part ?? pass)[this.seconds]];
  }

  bar(level, [start, seconds], colour, names, target) {
    const labels = () => names().flatMap((name, place) => (place ? [name] : [`${name} · ${duration(seconds)}`, name]));
    const width = this.painter.bar(start, seconds, this.rows[level], colour, labels, target);
    if (width) this.drawn.add(level);
    return width;
  }

  blockBar(pass, block) {
    const colour = palette().kinds[{ D: "delta_rule", in: "embedding", out: "projection" }[block.kind] ?? "attention"];
    const pick = block.layer >= 0 ? `layer:${block.layer}` : `op:-1:${block.kind === "in" ? "token_embd" : "output"}`;
    const names = () => [blockTitle(block), ...(block.layer >= 0 ? [String(block.layer)] : [])];
    return this.bar("layer", this.span(pass, block), colour, names, { pick, start: pass.start + block.start, seconds: block.seconds });
  }

  operationBar(pass, block, operation) {
    return this.bar("operation", this.span(pass, operation), colourOf(operation), () => [operation.name], aimAt(pass, block, operation));
  }

  rowBars(pass, block, operation) {
    const { painter } = this;
    const [start, seconds] = this.span(pass, operation);
    const [count, target] = [operation.matrix_rows, aimAt(pass, block, operation)];
    const each = seconds / count;
    if (painter.x(start + each) - painter.x(start) < 4) {
      const names = () => [`${whole(count)} rows of ${duration(each)} each`, `${whole(count)} rows`];
      if (painter.bar(start, seconds, this.rows.rows, colourOf(operation), names, target)) this.drawn.add("rows");
      return;
    }
    const { from, span } = painter.view;
    for (let row = Math.max(Math.floor((from - start) / each), 0); row < Math.min((from + span - start) / each, count); row += 1) {
      this.bar("rows", [start + row * each, each], colourOf(operation), () => [`row ${whole(row)}`, whole(row)], target);
    }
  }

  paint() {
    const { passes } = state.scene;
    const colour = (phase) => palette().phases[phase] ?? this.painter.colours.grey;
    for (const { phase, first, last } of stretches(passes).filter((each) => each.first[this.seconds] !== null)) {
      const span = [this.span(first)[0], last[this.start] + last[this.seconds] - first[this.start]];
      const target = { pick: phase, start: first.start, seconds: last.start + last.seconds - first.start };
      this.bar("phase", span, colour(phase), () => [capital(phase)], target);
    }
    const [first, last] = [camera.from, camera.from + camera.span].map((time) => passAt(time - this.shift, this.start));
    for (const pass of passes.slice(first, last + 1).filter((each) => each.phase !== "load")) {
      const names = () => [passTitle(pass), ...(pass.phase === "prefill" ? [plural(pass.tokens, "token"), whole(pass.tokens)] : [pass.phase])];
      const width = this.bar("pass", this.span(pass), colour(pass.phase), names, { pick: "pass", start: pass.start, seconds: pass.seconds });
      const inside = width > OPENS_AT.pass && this.opens && passDetail(pass);
      if (inside?.blocks) this.paintInside(pass, inside);
      else this.slices.push([...this.span(pass), pass]);
    }
  }

  paintInside(pass, inside) {
    for (const block of inside.blocks) {
      if (this.blockBar(pass, block) < OPENS_AT.layer) {
        this.slices.push([...this.span(pass, block), block]);
        continue;
      }
      for (const operation of operationsOf(inside, block)) {
        const width = this.operationBar(pass, block, operation);
        if (width > OPENS_AT.operation && operation.matrix_rows) this.rowBars(pass, block, operation);
        this.slices.push([...this.span(pass, operation), operation]);
      }
    }
  }

  /** Each level that is too fine to see shows what is under the playhead, magnified. */
  paintLenses({ pass, inside, block, operation }) {
    const { painter } = this;
    const lenses = block && [
      ["layer", null, block, () => inside.blocks.map((each) => this.blockBar(pass, each))],
      ["operation", block, operation, () => operationsOf(inside, block).map((each) => this.operationBar(pass, block, each))],
      ["rows", operation, null, () => operation.matrix_rows && this.rowBars(pass, block, operation)],
    ];
    const closed = LEVELS.findLastIndex((level) => this.drawn.has(level)) + 1;
    if (!this.opens) painter.text("A server doesn't say what happens inside a pass.", LEFT + 6, this.rows.layer.top + 12);
    for (const [level, parent, current, paintBars] of (this.opens && lenses) || []) {
      if (LEVELS.indexOf(level) < closed) continue;
      const row = this.rows[level];
      const [from, span] = this.span(pass, parent);
      painter.funnel(from, span, row);
      this.rows[level] = { top: row.top + row.funnel, height: row.height - row.funnel };
      painter.view = { from, span };
      paintBars();
      if (current) painter.outline(...this.span(pass, current), this.rows[level]);
      else if (!operation.matrix_rows) painter.text(`${operation.name} multiplies by no matrix`, LEFT + 6, row.top + (row.funnel + row.height) / 2);
    }
    painter.view = camera;
  }
}

const colourOf = (operation) => palette().kinds[state.handbook.operations[operation.name].kind];

const operationsOf = (inside, block) => range(block.end - block.first, block.first).map((place) => operationAt(inside, place));

function aimAt(pass, block, { name, start, seconds }) {
  return { pick: `op:${block.layer}:${name}`, start: pass.start + start, seconds };
}

/** Pale for how busy a resource is, and solid for the share of its best rate that it delivers. */
function paintStrip(painter, slices, limit, label, top, height) {
  painter.box(LEFT, top, plotWidth, height, painter.colours.track, 0.45);
  painter.text(label, LEFT - 8, top + height / 2 - 7, "ink", "right");
  painter.text("0–100%", LEFT - 8, top + height / 2 + 7, "muted", "right");
  const { context } = painter;
  for (const [key, alpha] of [[`${limit}_busy`, 0.3], [`${label}_share`, 1]]) {
    context.beginPath();
    for (const [start, seconds, figures] of slices) {
      const [left, width] = painter.visible(start, seconds);
      const tall = height * Math.min(figures[key], 1);
      if (width > 0) context.rect(left, top + height - tall, width, tall);
    }
    painter.fill(painter.colours[limit], alpha);
  }
  targets.push({ left: LEFT, width: plotWidth, top, height, pick: limit });
}

function paint(canvas, size) {
  const painter = new Painter(canvas, size);
  const now = moment();
  const names = hasMeasured() ? ["Measured", "Estimated"] : ["Estimated"];
  const strip = clamp(size.height * (hasMeasured() ? 0.075 : 0.15), 32, 110);
  const pitch = (size.height - AXIS - 2 * strip - 6 - (names.length + 1) * CAPTION) / (names.length * LEVELS.length);
  const shift = estimateShift();
  [targets, plotWidth] = [[], size.width - LEFT];
  paintAxis(painter, size.height);
  const playhead = (top, height) => {
    const x = painter.x(now.time);
    if (x >= LEFT && x <= size.width + 1) painter.box(Math.min(x, size.width - 1.5), top, 1.5, height, painter.colours.ink);
  };
  const caption = (title, remark, top) => {
    painter.box(0, top, size.width, CAPTION - 2, painter.colours.panel);
    painter.text(title, LEFT - 8, top + CAPTION / 2, "ink", "right");
    painter.text(remark, LEFT, top + CAPTION / 2);
    return top + CAPTION;
  };
  let top = AXIS;
  const tracks = names.map((name, place) => {
    const estimated = name === "Estimated";
    const basis = shift ? "slid to meet the measurement in the middle" : state.scene.machine.basis.replace(/^estimated /, "");
    const first = caption(name, estimated ? basis : "by the clock; a matrix's rows are even shares of its time", top);
    const rows = {};
    top = first;
    for (const level of LEVELS) {
      const height = pitch * (["phase", "pass"].includes(level) ? 0.79 : 1.14);
      rows[level] = { top, height: height - 2, funnel: height * 0.3 };
      painter.box(LEFT, top, plotWidth, height - 2, painter.colours.track, 0.45);
      painter.text(level, LEFT - 8, top + height - Math.min(height / 2, pitch * 0.42), "muted", "right");
      top += height;
    }
    const track = new Track(painter, rows, estimated, estimated ? shift : 0);
    track.paint();
    if (!place) playhead(first, top - first);
    track.paintLenses(now);
    return track;
  });
  top = caption("In use", `pale: busy, estimated · solid: ${names[0].toLowerCase()} rate, out of the machine's best`, top);
  paintStrip(painter, tracks[0].slices, "memory", "bandwidth", top, strip);
  paintStrip(painter, tracks[0].slices, "compute", "compute", top + 6 + strip, strip);
  playhead(top, size.height);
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

/** Where the first picture starts: after a measured load, which may be mostly compiling, once that is over. */
function opening({ pass }) {
  const [first] = state.scene.passes;
  return hasMeasured() && first.phase === "load" && pass !== first ? first.seconds : 0;
}

function draw({ width, height, scale }) {
  const now = moment();
  if (now.inside === undefined && !state.playing) return undefined;
  if (camera.scene !== state.scene.id) Object.assign(camera, { scene: state.scene.id, whole: true });
  if (camera.whole) Object.assign(camera, { from: opening(now), span: extent() - opening(now) });
  else if (state.playing) camera.from = clamp(now.time - camera.span / 2, 0, extent() - camera.span);
  const size = { width, height: Math.max(height - 74, 380), scale };
  const key = ([group, colour]) => h("span", h("i.swatch", { style: `--colour: ${colour}` }), group);
  const label = "The timeline. Scroll or press plus and minus to zoom, and drag to move.";
  return [
    heading("The request, to any depth", "Scroll to zoom. A funnel magnifies the playhead.", h("div.segments.scales", scales(now))),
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
