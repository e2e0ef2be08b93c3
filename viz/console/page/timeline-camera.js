// The stretch of time that the Timeline shows, and how its two clocks line up there.

import { clamp, lastAtOrBefore } from "./dom.js";
import { passDetail, set, state } from "./state.js";

export const camera = { scene: null, from: 0, span: 1, whole: true, flight: 0 }; // `whole` until the user moves it

export const hasMeasured = () => state.scene.measured !== "nothing";
const estimatedEnd = (pass) => pass.estimated_start + (pass.estimated ?? pass.seconds);
export const extent = () =>
  Math.max(state.scene.horizon ?? state.scene.seconds, estimatedEnd(state.scene.passes.at(-1)));

export function look(from, span) {
  camera.span = clamp(span, Math.max(extent() * 1e-12, 2e-9), extent());
  camera.from = clamp(from, 0, extent() - camera.span);
  camera.whole = false;
  set();
}

export function zoom(factor, share = 0.5) {
  cancelAnimationFrame(camera.flight);
  const span = clamp(camera.span * factor, 2e-9, extent());
  look(camera.from + (camera.span - span) * share, span);
}

/** Eases the span on a log scale, and moves in step with it so that the goal stays in sight. */
export function flyTo(start, seconds) {
  cancelAnimationFrame(camera.flight);
  const [goal, origin, began] = [
    { from: start - 0.06 * seconds, span: 1.12 * seconds },
    { ...camera },
    performance.now(),
  ];
  const lasts = matchMedia("(prefers-reduced-motion)").matches ? 0 : 450;
  const frame = () => {
    const time = lasts ? Math.min((performance.now() - began) / lasts, 1) : 1;
    const eased = time * time * (3 - 2 * time);
    const span = origin.span * (goal.span / origin.span) ** eased;
    const moved =
      Math.abs(goal.span / origin.span - 1) > 0.01 ? (span - origin.span) / (goal.span - origin.span) : eased;
    look(origin.from + (goal.from - origin.from) * moved, span);
    if (time < 1) camera.flight = requestAnimationFrame(frame);
  };
  frame();
}

export const passAt = (time, key) =>
  lastAtOrBefore(state.scene.passes.length, (place) => state.scene.passes[place][key], time);

/** The two clocks drift apart, so when zoomed in the estimate is slid to meet the measurement in the middle. */
export function estimateShift() {
  if (!hasMeasured() || camera.whole || camera.span > extent() / 3) return 0;
  const middle = camera.from + camera.span / 2;
  const pass = state.scene.passes[passAt(middle, "start")];
  const inside = camera.span < pass.seconds && passDetail(pass)?.operations;
  const across = (start, seconds, otherStart, otherSeconds) =>
    otherStart + otherSeconds * clamp((middle - start) / seconds, 0, 1);
  if (!inside) return middle - across(pass.start, pass.seconds, pass.estimated_start, pass.estimated ?? pass.seconds);
  const place = lastAtOrBefore(inside.start.length, (each) => inside.start[each], middle - pass.start);
  const lasts = (inside.start[place + 1] ?? pass.seconds) - inside.start[place];
  return (
    middle -
    across(
      pass.start + inside.start[place],
      lasts,
      pass.estimated_start + inside.estimated_start[place],
      inside.estimated[place],
    )
  );
}
