// Views describe elements with `h`, and `patch` brings the page into line, so focus and clicks survive a redraw.
// Strings only ever become text nodes: nothing in a prompt or a name can turn into markup.

const SVG = "http://www.w3.org/2000/svg";

/** An element, as in h("p.note", { title: "…" }, "text", child). The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const names = [...classes, ...[given.class].flat()].filter(Boolean).join(" ");
  return { tag, attributes: { ...given, class: names || null }, children: flatten(rest) };
}

function flatten(children) {
  return [children].flat(Infinity).filter((child) => child || child === 0);
}

/** An element's `key` tells it from another in its place, and `after(node)` is called once it is drawn. */
export function patch(parent, children) {
  const wanted = flatten(children);
  wanted.forEach((child, place) => {
    let node = parent.childNodes[place];
    const isText = !child.tag;
    const same = isText ? node?.nodeType === Node.TEXT_NODE : node?.drawn?.tag === child.tag;
    if (!same || node.drawn?.attributes.key !== child.attributes?.key) {
      const fresh = isText ? document.createTextNode("") : create(child.tag, parent);
      if (node) node.replaceWith(fresh);
      else parent.append(fresh);
      node = fresh;
    }
    if (!isText) update(node, child);
    else if (node.data !== String(child)) node.data = child;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function create(tag, parent) {
  return tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
}

function update(node, element) {
  const before = node.drawn?.attributes ?? {};
  const { attributes } = element;
  node.drawn = element;
  patch(node, element.children);
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (name === "value" || name === "checked") {
      const typing = node === document.activeElement && node.matches("textarea, [type=number]");
      if (!typing && String(node[name]) !== String(value ?? "")) node[name] = value ?? "";
    } else if (value === before[name] || name === "key" || name === "after") continue;
    else if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") node.style.cssText = value ?? "";
    else if (value === null || value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  attributes.after?.(node);
}

export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export const range = (count, first = 0) => Array.from({ length: Math.max(count, 0) }, (_, place) => first + place);

/** The last place in 0..count-1 whose `startOf` is at most `value`, or 0. */
export function lastAtOrBefore(count, startOf, value) {
  let [low, high] = [0, count - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (startOf(middle) <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}
