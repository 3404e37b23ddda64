// A watched run: one small chart for each stage, of its largest error as a multiple of the bound.

function stageChart(stage, samples, lastStep) {
  const [width, left, top, bottom] = [1200, 60, 24, 130];
  const points = samples.filter((sample) => stage in sample.of_bound)
    .map((sample) => ({ ...sample, share: Number(sample.of_bound[stage]) }));
  const [low, high] = decadesOf([0.1, 10, ...points.map(({ share }) => share)]);
  const x = (step) => left + 10 + (step / Math.max(1, lastStep)) * (width - left - 30);
  const y = (share) => {
    if (!Number.isFinite(share)) return top;
    return share > 0 ? bottom - 14 - ((Math.log10(share) - low) / (high - low)) * (bottom - top - 28) : bottom;
  };
  const tick = (kind, at, label) => [
    svg("line", { class: kind, x1: left, x2: width, y1: at, y2: at }),
    svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, label),
  ];
  const marks = points.map(({ first_step: first, last_step: last, share }) => {
    const [across, up] = [x(first), y(share)];
    const d = share <= 1 ? `M${across},${up}h0.01` : `M${across - 4},${up - 4}l8,8m0,-8l-8,8`;
    const what = Number.isFinite(share) ? `${scientific(share)} times the bound` : "differs";
    return svg("path", { class: share <= 1 ? "within" : "beyond", d }, svg("title", {}, `steps ${first} to ${last}: ${what}`));
  });
  const steps = new Set([0, 1, 2, 3, 4].map((quarter) => Math.round((lastStep * quarter) / 4)));
  const beyond = points.find(({ share }) => !(share <= 1));
  const summary = `${stage}: ${beyond ? `past its bound from step ${beyond.first_step}` : "within its bound wherever it was checked"}`;
  return svg("svg", { viewBox: `0 0 ${width + 6} ${bottom + 26}`, role: "img", "aria-label": summary },
    svg("text", { x: left, y: 12 }, summary),
    tick("rule", bottom, "0"), tick("bound", y(1), "bound"),
    [low, high].filter((power) => Math.abs(y(10 ** power) - y(1)) > 12).map((power) => tick("rule", y(10 ** power), `1e${power}`)),
    [...steps].map((step) => svg("text", { x: x(step), y: bottom + 20, "text-anchor": "middle" }, String(step))),
    marks);
}

function sampleChart(samples) {
  const stages = [...new Set(samples.flatMap((sample) => Object.keys(sample.of_bound)))];
  const lastStep = Math.max(...samples.map((sample) => sample.last_step));
  return html("figure", { id: "samples" },
    html("div", { class: "scroll" }, stages.map((stage) => stageChart(stage, samples, lastStep))),
    html("figcaption", {}, "Each mark is the largest error of some sampled steps, as a multiple of its bound. ",
      "The rest of this page shows the first sample that failed, or else the last."));
}
