// Elements, tables and charts. Text reaches the page only as text nodes and attribute values, never as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child !== null) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A report spells NaN and the infinities as strings, which Number() reads.
const scientific = (value) => (Number(value) === 0 ? "0" : Number(value).toExponential(1).replace("e+", "e"));
const digits = (value) => (value === undefined ? "" : String(Number(Number(value).toPrecision(7))));
const badge = (ok) => html("span", { class: ok ? "badge pass" : "badge fail" }, ok ? "ok" : "differs");

function table(label, heads, rows, attributes = {}) {
  const cell = (value, i) => {
    if (value instanceof HTMLTableCellElement) return value;
    return i === 0 ? html("th", { scope: "row" }, value) : html("td", {}, value);
  };
  return html("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label },
    html("table", attributes,
      html("thead", {}, html("tr", {}, heads.map((head) => html("th", { scope: "col" }, head)))),
      html("tbody", {}, rows.map((row) => html("tr", {}, row.map(cell))))));
}

// "grad/layers.3.mlp.up.weight" lies in "layers.3", and "grad/head.weight" in "head".
function layerOf(key) {
  const parts = key.slice(key.indexOf("/") + 1).split(".");
  const number = parts.findIndex((part) => /^\d+$/.test(part));
  return parts.slice(0, number < 0 ? Math.max(1, parts.length - 1) : number + 1).join(".");
}

function groupBy(items, nameOf) {
  const groups = new Map();
  for (const item of items) {
    const name = nameOf(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

// The whole powers of ten around the values that a log scale can show.
function decadesOf(values) {
  const powers = values.map((value) => Math.log10(value)).filter(Number.isFinite);
  if (powers.length === 0) return [-1, 0];
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  return [low, Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b))))];
}

// Each tensor's error and bound on a log scale, layer by layer. Each kind of mark is one path, so that thousands of
// tensors cost three elements. The layers that hold a `blamed` key are shaded, and the first such tensor is read out.
function errorChart(tensors, blamed) {
  const [width, left, top, bottom, margin] = [1200, 60, 24, 264, 20];
  const [low, high] = decadesOf(tensors.flatMap((tensor) => [tensor.error, tensor.bound]));
  const y = (value) => {
    if (!Number.isFinite(Number(value))) return top;
    if (Number(value) <= 0) return bottom;
    return bottom - margin - ((Math.log10(value) - low) / (high - low)) * (bottom - top - 2 * margin);
  };
  const layers = groupBy(tensors, (tensor) => layerOf(tensor.key));
  const ordered = [...layers.values()].flat();
  const pitch = (width - left) / Math.max(1, ordered.length);

  const parts = [];
  let [start, labelled] = [left, 0];
  [...layers].forEach(([name, members], i) => {
    const span = members.length * pitch;
    if (i % 2 === 0 && span > 3) parts.push(svg("rect", { class: "band", x: start, y: top, width: span, height: bottom - top }));
    if (members.some(({ key }) => blamed.has(key))) {
      parts.push(svg("rect", { class: "root", x: start, y: top, width: span, height: bottom - top }));
    }
    const label = name.length > 24 ? `\u2026${name.slice(-23)}` : name;
    const half = label.length * 3.7;
    const middle = Math.min(start + span / 2, width - half);
    if (middle - half > labelled) {
      parts.push(svg("text", { x: middle, y: top - 10, "text-anchor": "middle" }, label));
      labelled = middle + half + 4;
    }
    start += span;
  });
  const tick = (at, label) => parts.push(
    svg("line", { class: "rule", x1: left, x2: width, y1: at, y2: at }),
    svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, label));
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 8)) tick(y(10 ** power), `1e${power}`);
  tick(bottom, "0");
  if (tensors.some((tensor) => !Number.isFinite(Number(tensor.error)))) tick(top, "NaN, \u221e");

  const paths = { bound: "", within: "", beyond: "" };
  ordered.forEach((tensor, i) => {
    const x = left + (i + 0.5) * pitch;
    const reach = Math.min(12, pitch / 2);
    paths.bound += `M${x - reach},${y(tensor.bound)}h${2 * reach}`;
    if (tensor.ok) paths.within += `M${x},${y(tensor.error)}h0.01`;
    else paths.beyond += `M${x - 4},${y(tensor.error) - 4}l8,8m0,-8l-8,8`;
  });
  for (const [kind, d] of Object.entries(paths)) parts.push(svg("path", { class: kind, d }));

  const legend = "\u25cf error of a sound tensor \u2003 \u2715 error of one that differs \u2003 \u2014 bound";
  const caption = html("figcaption", { "aria-live": "polite" });
  let chosen = -1;
  const marker = svg("line", { class: "bound", y1: top, y2: bottom, "stroke-dasharray": 3, visibility: "hidden" });
  const choose = (index) => {
    chosen = Math.max(0, Math.min(ordered.length - 1, index));
    const { key, error, bound, ok } = ordered[chosen];
    const x = left + (chosen + 0.5) * pitch;
    fill(marker, { x1: x, x2: x, visibility: "visible" }, []);
    caption.textContent = `${key}: error ${scientific(error)}, bound ${scientific(bound)}, ${ok ? "ok" : "differs"}`;
  };
  const leave = () => {
    marker.setAttribute("visibility", "hidden");
    caption.textContent = "";
  };
  const differing = tensors.filter((tensor) => !tensor.ok).length;
  const chart = svg("svg", {
    viewBox: `0 0 ${width + 6} ${bottom + 10}`, role: "img", tabindex: 0,
    "aria-label": `Error against bound: ${differing} of ${tensors.length} tensors differ. The arrow keys read each.`,
    pointermove: (event) => {
      const box = chart.getBoundingClientRect();
      choose(Math.floor((((event.clientX - box.left) / box.width) * (width + 6) - left) / pitch));
    },
    keydown: (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) choose(chosen + move);
    },
    pointerleave: leave, blur: leave,
  }, parts, marker);
  const root = ordered.findIndex(({ key }) => blamed.has(key));
  if (root >= 0) choose(root);
  return html("figure", { id: "errors" }, caption, html("div", { class: "scroll" }, chart), html("p", { class: "muted" }, legend));
}

const placeOf = (run, rank) => run.mesh.map((axis, i) => `${axis.name} ${run.places[rank]?.[i] ?? "?"}`).join(", ");

// The error of what each rank holds. Ranks are ordered so that the blamed axis changes slowest: replicas that were
// never synced along it then stand as blocks.
function heatMap(run, tensors, axisName) {
  const [mostRows, mostColumns] = [12, 8];
  const shown = tensors.slice(0, mostRows);
  const count = Math.max(...shown.map((tensor) => tensor.rank_errors.length));
  const axis = run.mesh.findIndex(({ name }) => name === axisName);
  const all = Array.from({ length: count }, (_, rank) => rank);
  const worst = (rank) => Math.max(0, ...shown.map((tensor) => Number(tensor.rank_errors[rank]) / tensor.bound || 0));
  const ranks = all.map((rank) => [worst(rank), rank]).sort((a, b) => b[0] - a[0]).slice(0, mostColumns).map(([, rank]) => rank)
    .sort((a, b) => (run.places[a]?.[axis] ?? 0) - (run.places[b]?.[axis] ?? 0) || a - b);
  const rows = shown.map((tensor) => {
    const errors = ranks.map((rank) => Number(tensor.rank_errors[rank]));
    const largest = Math.max(...errors.filter(Number.isFinite));
    return [html("th", { scope: "row", class: "key" }, tensor.key), ...errors.map((error) => {
      if (Number.isNaN(error)) return "\u2013";
      const level = error <= Number(tensor.bound) ? 0 : 0.15 + 0.65 * Math.min(1, error / largest || 1);
      return html("td", { style: `--level: ${level}` }, error >= 0.01 ? error.toPrecision(3) : scientific(error));
    })];
  });
  const heads = ranks.map((rank) => [`rank ${rank}`, html("br", {}), html("small", {}, placeOf(run, rank))]);
  const left = [
    tensors.length > mostRows ? ` The first ${mostRows} of ${tensors.length} tensors are shown.` : "",
    count > mostColumns ? ` The ${mostColumns} worst of ${count} ranks are shown.` : "",
  ];
  return html("figure", { id: "heat" }, table("Error by rank", ["Tensor", ...heads], rows, { class: "heat" }),
    html("figcaption", {}, "Shaded: past the bound, and stronger for the row's larger errors. ",
      "A dash: the rank holds no part of it, or its error is NaN.", left));
}
