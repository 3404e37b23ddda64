// The part of the page that shows one run: the first that failed, until another is chosen in the grid.

// A bidirectional control would reorder the text around it, so it is spelled as in the other formats: \xe2\x80\xae.
function spellBidi(escape) {
  const character = JSON.parse(`"${escape}"`);
  return /\p{Bidi_Control}/u.test(character) ? encodeURIComponent(character).toLowerCase().replaceAll("%", "\\\\x") : escape;
}

const report = JSON.parse(document.getElementById("report").textContent.replace(/\\(u\w{4}|\\)/g, spellBidi));
const kindOf = (tensor) => (tensor.key.includes("/") ? tensor.key.split("/")[0] : "scalars");
const section = (title, ...content) => html("section", {}, html("h2", {}, title), content);

function chooser(label, values, chosen, change) {
  const options = values.map((value) => html("option", value === chosen ? { selected: "" } : {}, String(value)));
  return html("label", {}, `${label} `, html("select", { change: (event) => change(values[event.target.selectedIndex]) }, options));
}

function listRanks(ranks) {
  const runs = [];
  for (const rank of ranks) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(", ");
}

function facts(run) {
  const lines = [
    ...run.findings.flatMap((finding) => [
      ["found", `${finding.cause}: ${finding.message}`], ...finding.notes.map((note) => ["note", note]),
    ]),
    ...(run.reason ? [["note", run.reason]] : []),
    ...run.notes.map((note) => ["note", note]),
    ...run.unchecked.filter(({ stage }) => stage === "scale").map(({ reason }) => ["note", `scale unchecked: ${reason}`]),
  ];
  return html("dl", {}, lines.map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)]));
}

function mesh(run) {
  const shades = shadesOf(run);
  const drawing = html("div", {});
  const draw = (name) => drawing.replaceChildren(meshMap(run, shades.get(name)));
  const names = [...shades.keys()];
  draw(names[0]);
  return section("The ranks, by their mesh",
    names.length ? html("div", { class: "controls" }, chooser("Shade", names, names[0], draw)) : null, drawing);
}

// The chart and the heat map, for one step and one kind of key at a time.
function charts(run) {
  const root = run.findings[0];
  const blamed = new Set(root?.tensors.map((key) => (root.stage === "balance" ? key.replace(/^grad\//, "balance/") : key)));
  const first = run.tensors.find((tensor) => tensor.step === root?.step && blamed.has(tensor.key))
    ?? run.tensors.find((tensor) => !tensor.ok)
    ?? run.tensors.find((tensor) => kindOf(tensor) === "grad")
    ?? run.tensors.find((tensor) => kindOf(tensor) === "balance")
    ?? run.tensors[0];
  const view = { step: first.step, kind: kindOf(first) };
  const drawing = html("div", {});
  const draw = (change) => {
    Object.assign(view, change);
    const tensors = run.tensors.filter((tensor) => tensor.step === view.step && kindOf(tensor) === view.kind);
    const byRank = tensors.filter((tensor) => tensor.rank_errors).sort((a, b) => blamed.has(b.key) - blamed.has(a.key));
    drawing.replaceChildren(
      tensors.length ? errorChart(tensors, view.step === root?.step ? blamed : new Set()) : html("p", {}, "No such tensor was compared in this step."),
      byRank.length ? section("Error by rank, in the tensors that differ", heatMap(run, byRank, root?.axis)) : "");
  };
  draw({});
  const distinct = (valueOf) => [...new Set(run.tensors.map(valueOf))];
  return section("Relative error against bound, by layer",
    html("div", { class: "controls" },
      chooser("Tensors", distinct(kindOf), view.kind, (kind) => draw({ kind })),
      chooser("Step", distinct((tensor) => tensor.step), view.step, (step) => draw({ step }))),
    drawing);
}

// Ranks that recorded the same numbers share a row. Of many rows only the range shows; the mesh has each rank's.
function scalars(run) {
  const mostRows = 8;
  const rows = run.steps.flatMap((step) => {
    const columns = [step.losses, step.tokens, step.grad_norms];
    const ranks = Array.from({ length: Math.max(...columns.map((column) => column.length)) }, (_, rank) => rank);
    const alike = groupBy(ranks, (rank) => JSON.stringify(columns.map((column) => digits(column[rank]))));
    const name = `${step.step}${step.skipped ? " (skipped)" : ""}`;
    const extreme = (label, pick) => ["", `${label} of ${ranks.length}`, "", ...columns.map((column) => {
      const known = column.map(Number).filter((value) => !Number.isNaN(value));
      return known.length ? digits(pick(...known)) : "";
    })];
    const own = [
      ...(run.bounds === "balance" ? [] : [
        ["", "reference", "", digits(step.reference_loss), "", digits(step.reference_grad_norm)],
        ["", "all together", "", digits(step.loss), "", ""],
      ]),
      ...(alike.size > mostRows ? [extreme("least", Math.min), extreme("most", Math.max)]
        : [...alike].map(([numbers, same]) => ["", listRanks(same), same.length === 1 ? placeOf(run, same[0]) : "", ...JSON.parse(numbers)])),
    ];
    return own.map((row, i) => (i === 0 ? [name, ...row.slice(1)] : row));
  });
  const heads = ["Step", "Ranks", "Place", "Loss", "Tokens", "Gradient norm"];
  return section("Losses and norms by rank", table("Losses and norms", heads, rows, { id: "scalars" }));
}

function collectives(finding) {
  const otherEnd = ({ op, peer }) => (peer === undefined ? "" : ` ${op === "send" ? "to" : "from"} rank ${peer}`);
  const rows = finding.collectives.map((call) => [
    listRanks(call.ranks), call.op + (call.reduce ? `(${call.reduce})` : "") + otherEnd(call), call.axes.join(", ") || (call.group ? `${call.group} ranks` : ""),
    ...[call.dtype, call.elements, call.phase, call.microbatch, call.at].map((value) => String(value ?? "")),
  ]);
  const heads = ["Ranks", "Collective", "Axes", "Dtype", "Elements", "Phase", "Microbatch", "Line"];
  return section(finding.tensors.length ? `Collectives that touched ${finding.tensors[0]}` : "Collectives",
    rows.length ? table("Collectives", heads, rows, { id: "collectives" })
      : html("p", { class: "muted" }, "The capture names no collective that carried it."));
}

function optimizerBytes({ optimizer, by_rank: own, adamw_by_rank: adamw }) {
  const alike = groupBy(own.map((_, rank) => rank), (rank) => `${own[rank]} ${adamw[rank]}`);
  const rows = [...alike].map(([bytes, ranks]) => [listRanks(ranks), ...bytes.split(" ")]);
  return section("Bytes of optimizer state", table("Optimizer state", ["Ranks", optimizer, "With AdamW"], rows));
}

// Every tensor, a page at a time, so that sorting thousands stays instant.
function tensorTable(run) {
  const pageSize = 100;
  const orderable = (value) => (Number.isNaN(value) ? Infinity : value);
  const ratio = (tensor) => (Number(tensor.error) === 0 ? 0 : orderable(tensor.error / tensor.bound));
  const columns = [
    ["Step", (tensor) => tensor.step, String],
    ["Tensor", (tensor) => tensor.key, (key) => key],
    ["Error", (tensor) => orderable(Number(tensor.error)), (_, tensor) => scientific(tensor.error)],
    ["Bound", (tensor) => orderable(Number(tensor.bound)), (_, tensor) => scientific(tensor.bound)],
    ["Error / bound", ratio, (value) => String(Number(value.toPrecision(2)))],
    ["Verdict", (tensor) => Number(!tensor.ok), (differs) => badge(!differs)],
  ];
  const view = { column: 5, descending: true, text: "", onlyDiffering: false, page: 0 };
  const natural = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? natural.compare(a, b) : (a > b) - (a < b));
  const [body, count] = [html("tbody", {}), html("span", { id: "count", "aria-live": "polite" })];
  const heads = columns.map(([name], column) => html("th", { scope: "col" }, html("button", {
    type: "button", click: () => draw({ column, descending: view.column === column ? !view.descending : column > 1 }),
  }, name)));
  const [previous, next] = [["Previous", -1], ["Next", 1]].map(([name, move]) =>
    html("button", { type: "button", click: () => draw({ page: view.page + move }) }, name));

  function draw(change) {
    Object.assign(view, { page: 0 }, change);
    const valueOf = columns[view.column][1];
    const rows = run.tensors
      .filter((tensor) => tensor.key.toLowerCase().includes(view.text) && !(view.onlyDiffering && tensor.ok))
      .sort((a, b) => compare(valueOf(a), valueOf(b)) * (view.descending ? -1 : 1));
    const [begin, end] = [view.page * pageSize, Math.min(rows.length, (view.page + 1) * pageSize)];
    body.replaceChildren(...rows.slice(begin, end).map((tensor) => html("tr", {}, columns.map(([, value, show], i) =>
      html("td", i === 1 ? { class: "key" } : {}, show(value(tensor), tensor))))));
    heads.forEach((head, i) => head.setAttribute("aria-sort", i !== view.column ? "none" : view.descending ? "descending" : "ascending"));
    count.textContent = rows.length ? `${begin + 1}-${end} of ${rows.length}` : "none";
    [previous.disabled, next.disabled] = [begin === 0, end === rows.length];
  }
  draw({});
  return section("Every tensor",
    html("div", { class: "controls" },
      html("label", {}, "Filter ", html("input", { type: "search", input: ({ target }) => draw({ text: target.value.trim().toLowerCase() }) })),
      html("label", {}, html("input", { type: "checkbox", change: ({ target }) => draw({ onlyDiffering: target.checked }) }), " Only those that differ"),
      previous, count, next),
    html("div", { class: "scroll" }, html("table", { id: "tensors" }, html("thead", {}, html("tr", {}, heads)), body)));
}

const cells = document.querySelectorAll("#grid button");
const otherFindings = document.getElementById("findings");

function show(index) {
  const run = report.runs[index];
  for (const cell of cells) cell.setAttribute("aria-pressed", Number(cell.dataset.run) === index);
  for (const row of document.querySelectorAll("#stages > div")) row.hidden = Number(row.dataset.run) !== index;
  const bytes = run.optimizer_bytes;
  const isSweep = report.runs.length > 1;
  document.getElementById("run").replaceChildren(html("div", {},
    isSweep ? section(`Below: ${run.layout} in ${run.precision}`,
      html("p", { class: "muted" }, "Choose a cell of the grid to see another run."), facts(run)) : null,
    run.samples ? section("Distance from the bound, over the steps", sampleChart(run.samples)) : null,
    run.tensors.length ? charts(run) : null,
    isSweep ? null : otherFindings, // after the chart, which belongs on the first screen
    run.places.length > 1 && run.places.every((place) => place.length === run.mesh.length) ? mesh(run) : null,
    run.findings.length ? collectives(run.findings[0]) : null,
    run.steps.length ? scalars(run) : null,
    bytes ? optimizerBytes(bytes) : null,
    run.tensors.length ? tensorTable(run) : null));
}

for (const cell of cells) cell.addEventListener("click", () => show(Number(cell.dataset.run)));
if (report.runs.length) show(Math.max(0, report.runs.findIndex((run) => run.verdict === "fail")));
if (report.bisection) {
  const rows = report.bisection.trials.map(({ change, outcome }, i) => [String(i + 1), change, outcome]);
  document.getElementById("repeat").before(section("What bisect tried", table("Reruns", ["Rerun", "Change", "Outcome"], rows)));
}
for (const [title, value] of [["The scenario", report.scenario], ["The smallest case", report.bisection?.smallest]]) {
  if (!value) continue;
  document.getElementById("repeat").append(html("details", {}, html("summary", {}, title), html("pre", {}, JSON.stringify(value, null, 2))));
}
