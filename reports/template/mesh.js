// A job at a glance: one square for each rank, laid out by the mesh.

// Shares the axes between the columns and the rows, so that the map is as wide as fits. A long axis wraps.
function arrange(run) {
  const [mostColumns, wrap] = [64, 32];
  const axes = run.mesh.flatMap(({ name, size }, i) => {
    const index = (rank) => run.places[rank][i];
    if (size <= mostColumns) return size > 1 ? [{ name, size, index }] : [];
    return [
      { name: `${name}, in rows of ${wrap}`, size: Math.ceil(size / wrap), index: (rank) => Math.floor(index(rank) / wrap), down: true },
      { name, size: wrap, index: (rank) => index(rank) % wrap },
    ];
  });
  const count = (some) => some.reduce((product, axis) => product * axis.size, 1);
  // Of equally wide choices the last stays, which has the inner axes.
  const across = axes
    .reduce((choices, axis) => [...choices, ...choices.map((some) => [...some, axis])], [[]])
    .filter((some) => count(some) <= mostColumns && !some.some((axis) => axis.down))
    .reduce((best, some) => (count(some) >= count(best) ? some : best));
  return [across, axes.filter((axis) => !across.includes(axis))];
}

// In squares. A gap sets the groups of each inner axis apart.
const extentOf = (axes) => (axes.length ? axes[0].size * strideOf(axes) : 1);
const strideOf = (axes) => extentOf(axes.slice(1)) + (axes.length > 1 ? 0.4 : 0);
const offsetOf = (axes, rank) => axes.reduce((sum, axis, i) => sum + axis.index(rank) * strideOf(axes.slice(i)), 0);

// What can shade the map: a value for each rank, and how strongly it shows, from 0 to 1.
function shadesOf(run) {
  const root = run.findings[0];
  const step = run.steps.find((each) => each.step === root?.step) ?? run.steps[0];
  const tensors = run.tensors.filter((tensor) => tensor.rank_errors && tensor.step === root?.step);
  const finite = (values) => values.filter(Number.isFinite).sort((a, b) => a - b);
  const shades = new Map();
  if (tensors.length) {
    const values = run.places.map((_, rank) => Math.max(0, ...tensors
      .map((tensor) => Number(tensor.rank_errors[rank])).filter((error, i) => error > Number(tensors[i].bound))));
    const largest = finite(values).at(-1);
    shades.set("Largest error past its bound", { values, level: (value) => value && 0.15 + 0.85 * Math.min(1, value / largest || 1) });
  }
  for (const [name, column] of [["Gradient norm", step?.grad_norms], ["Loss", step?.losses], ["Tokens", step?.tokens]]) {
    const values = (column ?? []).map(Number);
    const sorted = finite(values);
    if (!sorted.length) continue;
    const middle = sorted[Math.floor(sorted.length / 2)];
    // Differences of rounding stay pale.
    const reach = Math.max(sorted.at(-1) - middle, middle - sorted[0], Math.abs(middle) / 100);
    shades.set(`${name}, by its distance from the median`, { values, level: (value) => Math.min(1, Math.abs(value - middle) / reach || 0) });
  }
  return shades;
}

function meshMap(run, shade) {
  const [across, down] = arrange(run);
  const pitch = Math.min(28, 1180 / extentOf(across));
  const blamed = new Set(run.findings.flatMap((finding) => finding.ranks ?? finding.rank ?? []));
  const corner = (rank) => [1 + offsetOf(across, rank) * pitch, 1 + offsetOf(down, rank) * pitch];
  const names = (axes) => axes.map((axis) => axis.name).join(", then ");
  const splits = ({ role, experts }) => (experts ? "experts" : { pipeline: "layers", context: "positions" }[role]);
  const legend = [
    `${run.places.length} ranks. Across: ${names(across)}.`, down.length ? ` Down: ${names(down)}.` : "",
    ...run.mesh.filter((axis) => axis.size > 1 && splits(axis)).map((axis) => ` ${axis.name} splits the ${splits(axis)}.`),
    blamed.size ? ` \u2715 marks ${blamed.size === 1 ? "rank" : "ranks"} ${listRanks([...blamed].sort((a, b) => a - b))}, at fault.` : "",
  ].join("");
  const caption = html("figcaption", { "aria-live": "polite" }, legend);
  let chosen = -1;
  const choose = (rank) => {
    squares[chosen]?.classList.remove("chosen");
    chosen = Math.min(rank, squares.length - 1);
    squares[chosen]?.classList.add("chosen");
    caption.textContent = chosen < 0 ? legend
      : `rank ${chosen} (${placeOf(run, chosen)})${shade ? `: ${digits(shade.values[chosen])}` : ""}${blamed.has(chosen) ? ", at fault" : ""}`;
  };
  const squares = run.places.map((_, rank) => {
    const [x, y] = corner(rank);
    const style = `--level: ${shade?.level(shade.values[rank]) ?? 0}`;
    return svg("rect", { x, y, width: pitch - 2, height: pitch - 2, style, pointerenter: () => choose(rank) });
  });
  const arm = pitch - 10;
  const marks = [...blamed].filter((rank) => run.places[rank]).map(corner)
    .map(([x, y]) => `M${x + 4},${y + 4}l${arm},${arm}m0,${-arm}l${-arm},${arm}`);
  const [width, height] = [across, down].map((axes) => extentOf(axes) * pitch + 2);
  return html("figure", { id: "mesh" }, svg("svg", {
    viewBox: `0 0 ${width} ${height}`, style: `width: ${width}px`, role: "img", tabindex: 0,
    "aria-label": `${legend} The arrow keys read each.`,
    keydown: (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) choose(Math.max(0, chosen + move));
    },
    pointerleave: () => choose(-1), blur: () => choose(-1),
  }, squares, svg("path", { class: "beyond", d: marks.join(""), "pointer-events": "none" })), caption);
}
