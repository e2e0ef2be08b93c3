// The palette of viz/palette.py, as CSS variables and for drawing on a canvas.

import { clamp } from "./dom.js";
import { set, state } from "./state.js";

export const palette = () => state.handbook.palette[state.dark ? "dark" : "light"];

export function useTheme(dark) {
  set({ dark });
  const root = document.documentElement;
  root.dataset.theme = dark ? "dark" : "light";
  for (const [group, prefix] of [
    ["colours", ""],
    ["dimensions", "axis-"],
    ["kinds", "kind-"],
    ["phases", "phase-"],
  ]) {
    for (const [name, colour] of Object.entries(palette()[group])) root.style.setProperty(`--${prefix}${name}`, colour);
  }
}

export const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** The colour of a value from -1 to 1. */
export function signed(fraction) {
  const stops = palette().signed;
  const place = clamp((fraction + 1) / 2, 0, 1) * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  const channel = (stop, at) => parseInt(stop.slice(at, at + 2), 16);
  const mixed = (at) =>
    channel(stops[below], at) * (below + 1 - place) + channel(stops[below + 1], at) * (place - below);
  return `rgb(${[1, 3, 5].map((at) => Math.round(mixed(at))).join(" ")})`;
}

const ruler = document.createElement("canvas").getContext("2d");

/** The width of a label, in the units that its size is in. */
export function textWidth(text, size, mono = false) {
  fonts[mono] ??= cssValue(mono ? "--mono" : "--sans");
  ruler.font = `100px ${fonts[mono]}`;
  return (ruler.measureText(text).width * size) / 100;
}

const fonts = {};
