// Flow: one pass as tensors on a log scale, with a colour for each dimension. The arrow keys walk it.

import { h, range } from "./dom.js";
import { bytes, digits, duration, plural, quantity, whole } from "./format.js";
import { MIXERS, badge, blockTitle, choice, expertCells, explains, figure, heading, heatmap, note, openMatrix, passTitle, swatch, withoutOperations } from "./parts.js";
import { stepPass } from "./player.js";
import { modelOf, moment, nearestLayer, operationAt, seekInside, seekLayer, set, state, values } from "./state.js";
import { textWidth } from "./theme.js";

const NOTCH = 3.9; // a doubling
const GAP = 5;
const MARGIN = 20; // left of a tensor, for its number of rows
const LIFELINE = 4;
const NAME_SIZE = 9.5;

const side = ([, length]) => 5 + NOTCH * Math.log2(Math.max(length, 1));
const axisColour = ([letter]) => `var(--axis-${letter})`;
const stepsOf = (inside, block) => inside.graphs[block.graph];

function number(axis, x, y, anchor) {
  return h("text.axis", { x, y, "text-anchor": anchor, fill: axisColour(axis) }, whole(axis[1]));
}

/** A rectangle whose bottom left corner is at x, y, with each edge in its dimension's colour. */
function tensor({ rows, columns, copies, holds }, x, y, read = 0) {
  const [width, height] = [side(columns), side(rows)];
  const top = y - height;
  return [
    copies && h("path.copies", { d: `M${x + 3} ${top - 2.5}h${width}v${height}`, stroke: axisColour(copies) }),
    h(`rect.tensor.${holds}`, { x, y: top, width, height }),
    read > 0 && h("rect.read", { x, y: top, width: width * read, height }),
    h("path.edge", { d: `M${x} ${top}h${width}M${x} ${y}h${width}`, stroke: axisColour(columns) }),
    h("path.edge", { d: `M${x} ${top}v${height}M${x + width} ${top}v${height}`, stroke: axisColour(rows) }),
  ];
}

/** The tokens of a pass may not see those after them. */
function mask({ rows, columns }, x, y) {
  const [width, height] = [side(columns), side(rows)];
  const corner = Math.max(width * Math.min(rows[1] / columns[1], 1), 7);
  return h("path.mask", { d: `M${x + width - corner} ${y - height}h${corner}v${height}z` }, h("title", "The causal mask"));
}

/** A step's size and how to draw it. A product has its weight above its result, and its input to the left. */
function stepCell(step, reserved) {
  const { left, right, result } = step;
  const room = right?.holds === "cache" && reserved ? ["S", reserved] : null;
  const roomy = (axis) => (room && axis[0] === "S" ? Math.max(side(room), side(axis)) : side(axis));
  const margin = result.rows[1] > 99 ? MARGIN : MARGIN - 8;
  const before = margin + (left ? Math.max(side(left.columns), textWidth(whole(left.columns[1]), 9)) + GAP : 0);
  const drawn = before + Math.max(roomy(result.columns), 14) + (result.copies ? 4 : 0);
  const width = Math.max(drawn, textWidth(step.name, NAME_SIZE, true)) + 12;
  const paint = (x, y, read) => {
    const start = x + (width - drawn) / 2;
    const at = start + before;
    const above = y - side(result.rows) - GAP - (result.copies ? 2 : 0);
    const count = result.copies ? ` ×${result.copies[1]}` : "";
    return [
      number(result.rows, start + margin - 3, y - side(result.rows) / 2 + 3, "end"),
      left && [
        tensor(left, at - GAP - side(left.columns), y),
        number(left.columns, at - GAP - side(left.columns) / 2, y + 11, "middle"),
        room && h("rect.room", { x: at, y: above - roomy(right.rows), width: roomy(right.columns), height: roomy(right.rows) }),
        tensor(right, at, above, read),
        number(right.rows, at - 3, above - side(right.rows) / 2 + 3, "end"),
      ],
      tensor(result, at, y),
      step.masked && mask(result, at, y),
      h("text.axis", { x: at + (count ? 0 : side(result.columns) / 2), y: y + 11, "text-anchor": count ? "start" : "middle", fill: axisColour(result.columns) },
        whole(result.columns[1]), count && h("tspan", { fill: axisColour(result.copies) }, count)),
      h("text.name", { x: x + width / 2, y: y + 24, "text-anchor": "middle" }, step.name),
    ];
  };
  return { width, height: side(result.rows) + (right ? roomy(right.rows) + GAP + 2 : 0) + 6, paint };
}

function groupingCell({ heads, kv_heads }) {
  const label = `${heads} heads share ${kv_heads}`;
  const width = Math.max(Math.min(heads * 7, 130), textWidth(label, NAME_SIZE, true)) + 16;
  const paint = (x, y) => {
    const at = (place, count) => x + 8 + ((place + 0.5) * (width - 16)) / count;
    const dot = Math.min((width - 16) / heads / 2 - 0.4, 3);
    const group = (head) => Math.floor((head * kv_heads) / heads);
    return [
      h("path.joins", { d: range(heads).map((head) => `M${at(head, heads)} ${y - 30}L${at(group(head), kv_heads)} ${y - 4}`).join("") }),
      range(heads).map((head) => h("circle", { cx: at(head, heads), cy: y - 30, r: Math.max(dot, 0.6), fill: "var(--axis-H)" })),
      range(kv_heads).map((head) => h("rect", { x: at(head, kv_heads) - dot - 1, y: y - 6, width: 2 * dot + 2, height: 7, fill: "var(--cache)" })),
      h("text.name", { x: x + width / 2, y: y + 24, "text-anchor": "middle" }, label),
    ];
  };
  return { width, height: 40, paint, pick: "grouping" };
}

function expertsCell(model, block) {
  const columns = Math.ceil(Math.sqrt(model.experts));
  const size = Math.min(64 / columns, 13);
  const height = Math.ceil(model.experts / columns) * size;
  const label = block.routing ? `${block.routing.woken} of ${model.experts} woke` : `${model.active_experts} of ${model.experts} each`;
  const width = Math.max(columns * size, textWidth(label, NAME_SIZE, true)) + 14;
  const paint = (x, y) => [
    h("g", { transform: `translate(${x + (width - columns * size) / 2} ${y + 4 - height})` }, expertCells(model, block, columns, size)),
    h("text.name", { x: x + width / 2, y: y + 24, "text-anchor": "middle" }, label),
  ];
  return { width, height, paint, pick: "experts" };
}

/** For each tensor of a layer: the steps that it lives from and to, and a lane that no other has meanwhile. */
function lifetimes(steps) {
  const entering = steps.findLastIndex((step) => step.reads_stream);
  const lives = steps.map((step, from) => ({ from, to: step.readers.at(-1) ?? from + 0.5, colour: axisColour(step.result.columns), outlives: step.outlives }));
  const busyUntil = [];
  return [...(entering >= 0 ? [{ from: -1, to: entering, colour: "var(--axis-W)" }] : []), ...lives].map((life) => {
    const free = busyUntil.findIndex((until) => until <= life.from);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = life.outlives ? Math.ceil(life.to) + 1 : life.to;
    return { ...life, lane };
  });
}

function lifelines(lives, cells, y, width) {
  const steps = cells.filter((cell) => cell.step);
  if (!steps.length) return [];
  const [first, last] = [steps[0], steps.at(-1)];
  const middle = (place) => steps[place - first.place].x + steps[place - first.place].width / 2;
  return lives
    .filter((life) => life.from <= last.place && life.to >= first.place)
    .map((life) => {
      const from = life.from < first.place ? first.x : middle(life.from) + 2;
      const ends = life.to <= last.place;
      const to = Math.min(!ends ? last.x + last.width : middle(Math.floor(life.to)) + (life.to % 1 || life.outlives ? 26 : -2), width);
      const at = y + life.lane * LIFELINE;
      const colour = { cache: "var(--cache)", state: "var(--purple)" }[life.outlives] ?? life.colour;
      const arrow = life.outlives && (ends || life.to % 1) ? `m-5 -3l5 3l-5 3` : "";
      return h("path.life", { d: `M${from} ${at}H${to}${arrow}`, stroke: colour, class: life.outlives && "outlives" });
    });
}

function wrap(cells, width) {
  const rows = [[]];
  let x = 0;
  for (const cell of cells) {
    if (x > 0 && x + cell.width > width) {
      rows.push([]);
      x = 0;
    }
    rows.at(-1).push({ ...cell, x });
    x += cell.width;
  }
  return rows;
}

function seekStep(inside, block, place) {
  const steps = stepsOf(inside, block);
  const siblings = steps.filter((step) => step.operation === steps[place].operation);
  seekInside(operationAt(inside, block.first + steps[place].operation), (siblings.indexOf(steps[place]) + 0.5) / siblings.length);
  if (state.pick.startsWith("op:")) set({ pick: `op:${block.layer}:${steps[place].name}` });
}

function currentStep({ inside, block, operation, progress }) {
  const steps = stepsOf(inside, block);
  const places = range(steps.length).filter((place) => steps[place].operation === operation.place - block.first);
  return places[Math.min(Math.floor(progress * places.length), places.length - 1)];
}

function lane(now, { title, block, part, unused }, width) {
  const { inside, pass } = now;
  const model = modelOf(pass);
  const steps = stepsOf(inside, block);
  const reserved = pass.model === "target" ? state.scene.room.positions[block.layer] : 0;
  const cells = steps.flatMap((step, place) => {
    if (part && step.part !== part) return [];
    return [
      step.name === "attention.scores" && groupingCell(model),
      { ...stepCell(step, reserved), step, place },
      step.name === "router" && expertsCell(model, block),
    ].filter(Boolean);
  });
  if (!cells.length) return null;
  const lives = lifetimes(steps);
  const current = block === now.block ? currentStep(now) : -1;
  const row = (rowCells) => {
    const base = Math.max(...rowCells.map((cell) => cell.height)) + 4;
    const places = rowCells.filter((cell) => cell.step).map((cell) => cell.place);
    const lanes = Math.max(0, ...lives.filter((life) => life.from <= places.at(-1) && life.to >= places[0]).map((life) => life.lane));
    const drawCell = (cell) => {
      const isCurrent = cell.place === current;
      const pick = cell.step ? explains(`op:${block.layer}:${cell.step.name}`, () => seekStep(inside, block, cell.place)) : explains(cell.pick);
      return h(
        "g.step",
        { ...pick, class: isCurrent && "current", "data-step": cell.step?.name },
        h("rect.hit", { x: cell.x + 1, y: 1, width: cell.width - 2, height: base + 28, rx: 5 }),
        cell.paint(cell.x, base, isCurrent && cell.step.right?.holds === "weight" ? now.progress : 0),
      );
    };
    return h("svg", { viewBox: `0 0 ${width} ${base + 39 + lanes * LIFELINE}` }, rowCells.map(drawCell), lifelines(lives, rowCells, base + 34, width));
  };
  const spilled = pass.model === "target" && block.layer >= 0 && block.layer < state.scene.room.layers_in_system_memory;
  return h(
    "section.lane",
    { class: [unused && "unused", spilled && "spilled"] },
    h("h3", title, unused && h("span.note", ` not in this layer; shown for layer ${block.layer}`), spilled && h("span.note", explains("spill"), " in system memory")),
    wrap(cells, width).map(row),
  );
}

function lanesOf(now) {
  const { blocks } = now.inside;
  const layer = nearestLayer(now);
  const isDelta = (block) => block.kind === "D";
  const other = blocks.filter((block) => block.layer >= 0 && isDelta(block) !== isDelta(layer)).sort((a, b) => Math.abs(a.layer - layer.layer) - Math.abs(b.layer - layer.layer))[0];
  const mixers = [layer, other].filter(Boolean).sort((a, b) => isDelta(b) - isDelta(a));
  const outside = (kind) => blocks.filter((block) => block.kind === kind).map((block) => ({ title: blockTitle(block), block }));
  return [
    ...outside("in"),
    ...mixers.map((block) => ({ title: block === layer ? `Layer ${block.layer} · ${MIXERS[block.kind]}` : MIXERS[block.kind], block, part: "mixer", unused: block !== layer })),
    { title: `Layer ${layer.layer} · ${layer.graph.includes("experts") ? "Experts" : "Feed-forward"}`, block: layer, part: "feed-forward" },
    ...outside("out"),
  ];
}

/** As in [1 × 576] · [576 × 1,536] → [1 × 1,536], with the shared dimension struck out. */
export function shapeLine({ left, right, result }) {
  const axis = (each, struck) => h(struck ? "s" : "span", { style: `color: ${axisColour(each)}`, title: state.handbook.dimensions[each[0]] }, whole(each[1]));
  const shape = ({ rows, columns }, struck) => ["[", axis(rows, struck === "rows"), " × ", axis(columns, struck === "columns"), "]"];
  return h("code.shapes", left && [shape(left, "columns"), " · ", shape(right, "rows"), " → "], shape(result), result.copies && [" × ", axis(result.copies)]);
}

function realValues(now, step) {
  const found = values(`values/${now.pass.index}`);
  const real = found?.layers?.[now.block.layer]?.[step.name];
  if (!real) return h("div.values", note(found?.error ?? "Working out the values…"));
  const inner = step.name.includes(".");
  const which = `${inner ? "Head 0, last" : "First"} ${real.corner[0].length} values of the last ${real.corner.length > 1 ? plural(real.corner.length, "token") : "token"}`;
  const numbers = real.corner.at(-1).slice(0, 4).map((value, place) => [figure(`value.${place}`, digits(value)), " "]);
  return h(
    "div.values",
    note(which),
    heatmap(real.corner, { label: which, cell: Math.min(17 / real.corner[0].length, 0.9) }),
    h("code", numbers, real.corner[0].length > 4 && "…"),
    note(`from ${digits(real.least)} to ${digits(real.most)}, rms ${digits(real.rms)}`),
  );
}

function card(now) {
  const { inside, block, operation, pass } = now;
  const step = stepsOf(inside, block)[currentStep(now)];
  const topic = state.handbook.operations[step.name];
  const matrix = modelOf(pass).matrices[block.layer]?.[step.name];
  const whose = step.name.startsWith("attention") ? "All of attention: " : "";
  return h(
    "div.card.step-card",
    h(
      "div",
      h("h3", topic.title, " ", h("code.note", figure("step", step.name)), matrix && h("button.link", { onclick: () => openMatrix(block.layer, step.name) }, "Open the matrix")),
      h("p", topic.sentence),
      h("p", shapeLine(step)),
      h("code.note", topic.equation),
      note(whose, figure("op.bytes", bytes(operation.bytes)), " · ", figure("op.flops", quantity(operation.flops, "FLOP")), " ", badge(state.scene.counts), " ",
        figure("op.seconds", duration(operation.seconds)), " ", badge(state.scene.measured === "operations" ? "measured" : "estimated")),
    ),
    realValues(now, step),
  );
}

function legend(inside) {
  const { dimensions, palette } = state.handbook;
  const axes = Object.values(inside.graphs).flat().flatMap((step) => [step.result.rows, step.result.columns, step.right?.rows]);
  const used = new Set(axes.map((axis) => axis?.[0]));
  const letters = Object.keys(dimensions).filter((letter) => used.has(letter) && letter !== "k");
  const byColour = new Map();
  for (const letter of letters) {
    const colour = palette.light.dimensions[letter];
    if (!byColour.has(colour)) byColour.set(colour, letter);
  }
  const names = { H: "heads", C: "channels", F: used.has("C") ? "inner width, channels" : "inner width" };
  return h("p.note.legend", [...byColour.values()].map((letter) => h("span", swatch(`axis-${letter}`, "line"), names[letter] ?? dimensions[letter])));
}

function centre(lanes, behavior) {
  const [row, frame] = [lanes.querySelector(".current")?.closest("svg"), lanes].map((each) => each?.getBoundingClientRect());
  if (row) lanes.scrollBy({ top: (row.top + row.bottom - frame.top - frame.bottom) / 2, behavior });
}

function draw({ width }) {
  const now = moment();
  if (!now.block) return withoutOperations(now);
  const layers = now.inside.blocks.filter((each) => each.layer >= 0).map((each) => [each.layer, `Layer ${each.layer}`]);
  const follow = (node) => {
    const here = `${now.block.kind} ${currentStep(now)}`;
    if (node.followed === here) return;
    const behavior = node.followed && !state.playing && !matchMedia("(prefers-reduced-motion)").matches ? "smooth" : "instant";
    node.followed = here;
    const racing = state.playing && state.speed === "guided"; // a pass then takes a blink, and following it would only shake
    if (!racing) queueMicrotask(() => centre(node, behavior));
  };
  return [
    heading(
      passTitle(now.pass),
      "Each doubling adds one notch. The lines beneath show how long each tensor lives.",
      h("button", { "aria-label": "Previous step", title: "Left arrow", onclick: () => walk(-1) }, "←"),
      h("button", { "aria-label": "Next step", title: "Right arrow", onclick: () => walk(1) }, "→"),
      choice("Layer", nearestLayer(now).layer, layers, (layer) => seekLayer(Number(layer))),
    ),
    legend(now.inside),
    h("div.lanes", { after: follow }, lanesOf(now).map((each) => lane(now, each, width - 26))),
    card(now),
  ];
}

function walk(direction) {
  const now = moment();
  if (!now.block) {
    if (now.inside === undefined) return;
    stepPass(direction);
    return;
  }
  const { inside, block } = now;
  const place = currentStep(now) + direction;
  const beside = inside.blocks[inside.blocks.indexOf(block) + direction];
  if (stepsOf(inside, block)[place]) seekStep(inside, block, place);
  else if (beside) seekStep(inside, beside, direction > 0 ? 0 : stepsOf(inside, beside).length - 1);
  else if (state.scene.passes[state.place + direction]) set({ playing: false, place: state.place + direction, at: direction > 0 ? 0 : 1 });
}

export const flow = { title: "Flow", draw, step: walk };
