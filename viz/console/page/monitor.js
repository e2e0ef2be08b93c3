// The figures that a user would ask for, measured beside estimated.

import { h } from "./dom.js";
import { bytes, digits, duration } from "./format.js";
import { badge, explains, figure, note, swatch } from "./parts.js";
import { moment, state } from "./state.js";

const TOPIC_OF = {
  load: "load",
  first_token: "prefill",
  prefill_rate: "prefill",
  decode_rate: "decode",
  total: "basis",
};

export function monitor() {
  const { scene } = state;
  if (!scene) return [h("h3", "Monitor"), note("First token, tokens a second, memory and the limit appear here.")];
  const { pass } = moment();
  const { room, models, machine } = scene;
  const bases = scene.measured === "nothing" ? ["estimated"] : ["measured", "estimated"];
  const row = (each) =>
    h(
      "tr",
      h("th", h("span", explains(TOPIC_OF[each.id]), each.label)),
      bases.map((basis) => figure(`${each.id}.${basis}`, (each.unit ? duration : digits)(each[basis]), "td")),
    );
  const wide = (label, pick, basis, ...content) =>
    h(
      "tr",
      h(
        "td",
        { colspan: 1 + bases.length },
        h(
          "div.between",
          h("span", h("span.note", explains(pick), label), " ", bases.length > 1 && badge(basis)),
          h("span", content),
        ),
      ),
    );
  const outOf = room.in_system_memory
    ? `, ${bytes(room.in_system_memory)} off the card`
    : room.capacity > 0 && ` of ${bytes(room.capacity)}`;
  return [
    h("p.subject", h("b", { title: models.target.name }, models.target.name), " ", models.target.quant),
    h("p.note", `on ${machine.name}`),
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          h("td"),
          bases.map((basis) => h("th", h("span", explains("basis"), badge(basis)))),
        ),
      ),
      h(
        "tbody",
        !scene.problem && scene.monitor.map(row),
        wide("Memory", "room", room.basis, figure("memory", bytes(room.needed)), outOf),
        pass &&
          wide(
            "Limit now",
            pass.limit,
            pass.limit === "disk" ? bases[0] : "estimated",
            swatch(pass.limit === "disk" ? "green" : pass.limit),
            figure("limit", pass.limit, "b"),
          ),
      ),
    ),
  ];
}
