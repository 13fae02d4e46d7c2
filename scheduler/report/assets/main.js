// Fills the page from the plan's contents.

function fillLegend() {
  const kinds = new Set(drawn.flatMap(({ stretches }) => stretches.map(({ kind }) => kind)));
  const entries = Object.entries(KIND_NAMES).filter(([kind]) => kinds.has(kind));
  if (drawn.some((buffer) => buffer.isRefused)) entries.push(["refusal", "a pass refused a change"]);
  find("#legend").append(...entries.map(([kind, name]) => element("span", "", swatch(kind), name)));
}

function fillPeak() {
  const held = largestFirst(plan.buffers.filter((buffer) => buffer.isAtPeak && buffer.nbytes));
  const gaps = plan.total - bytesOf(held);
  const rest = gaps ? ` The other ${size(gaps)} is gaps in the arena.` : "";
  find("#peak").append(
    paragraph(`${size(bytesOf(held))} in ${counted(held.length, "buffer")}.${rest}`),
    drawn.length
      ? paragraph("The peak is first reached by ", commandText(plan.peak))
      : paragraph("The arena is empty."),
  );
  find("#layers").hidden = !held.length;
  if (!held.length) return;
  find("#peak").append(bufferTable(held, SHARE));
  find("#layers").append(layerTable(held));
}

function fillPasses() {
  for (const [name, records] of grouped(plan.records, (record) => [record.pass])) {
    const refused = records.filter((record) => record.refusal).length;
    const counts = `: ${digits(records.length - refused)} done, ${digits(refused)} refused`;
    const summary = element("summary", "", element("b", "", name), counts);
    find("#passes").append(element("details", "", summary, recordTable(records)));
  }
  if (!plan.records.length) find("#passes").append(paragraph("No pass changed or refused anything."));
}

function showKeptInChart() {
  details.keep(details.kept, chart.figure);
  chart.plot.focus({ preventScroll: true });
  find("#buffers").scrollIntoView();
}

const details = new Details(find("#details"), () => chart?.draw(), showKeptInChart);
const chart = drawn.length ? new Chart(find("#chart"), details) : null;
const search = new Search(find("#search"), find("#count"), find("#matches"));
find("#chart").hidden = !chart;
fillSummary();
fillFigures();
fillParts();
fillLegend();
fillBudget();
fillPeak();
fillPasses();
find("#all").append(bufferTable(largestFirst(plan.buffers), LIFETIME));
find("#explanation").hidden = !plan.explanation;
find("#explanation pre").append(plan.explanation ?? "");
