// The tables of buffers, of layers, and of what the passes did.

const SIZE = ["Size", "number", ({ nbytes }) => size(nbytes)];
const SHARE = ["Share", "number optional", ({ nbytes }) => percent(nbytes / (plan.total || 1))];
const LIFETIME = [
  "Commands",
  "number optional",
  ({ start, end }) => (start < end ? `${start} to ${end - 1}` : "none"),
];

// A row is chosen by a click anywhere on it. Its button, which has nothing else to do, serves the keyboard.
const rowButton = (...children) => element("button", "link", ...children);
const twoLines = (first, second) =>
  element("div", "", element("div", "", first), element("div", "note", second));
const layerAndLine = ({ layer, source }) =>
  layer ? twoLines(element("span", "", ...wrappable(layer)), source) : source;

function bufferTable(buffers, lastColumn) {
  const name = ({ name, type, merged }) =>
    twoLines(
      rowButton(nameCode(name)),
      [type, merged.length && `with ${digits(merged.length)} merged`].filter(Boolean).join(", "),
    );
  const kind = ({ value }) =>
    twoLines(element("span", "", swatch(value.kind), KIND_NAMES[value.kind]), value.ops.join(" "));
  const columns = [
    ["Buffer", "", name],
    ["Holds", "medium optional", kind],
    ["Layer and line", "", ({ value }) => layerAndLine(value)],
    SIZE,
    lastColumn,
  ];
  return table(buffers, columns, (row, buffer) => {
    row.className = "choice";
    row.onpointerenter = () => details.point(buffer);
    row.onpointerleave = () => details.point(null);
    row.onclick = () => {
      details.keep(buffer, row);
      if (buffer.isDrawn) chart.reveal(buffer);
    };
  });
}

function choiceTable(items, columns, choose) {
  return table(items, columns, (row, item) => {
    row.className = "choice";
    row.onclick = () => choose(item);
  });
}

function layerTable(buffers) {
  const groups = grouped(buffers, ({ value }) => [value.layer || value.source || "(unused)"]);
  const layers = largestFirst([...groups].map(([name, own]) => ({ name, own, nbytes: bytesOf(own) })));
  const amounts = ({ own }) => {
    const byKind = [...grouped(own, ({ value }) => [value.kind])].map(([kind, some]) => ({
      kind,
      nbytes: bytesOf(some),
    }));
    const parts = largestFirst(byKind).map(({ kind, nbytes }) =>
      note(swatch(kind), `${KIND_NAMES[kind]} ${size(nbytes)}`),
    );
    return element("div", "amounts", ...parts);
  };
  const columns = [
    ["Layer, or line", "", ({ name }) => rowButton(nameCode(name))],
    ["Of which", "long optional", amounts],
    SIZE,
    SHARE,
  ];
  return choiceTable(layers, columns, ({ name, own }) => search.lookFor(name, own));
}

function recomputedTable(records) {
  const columns = [
    ["Recomputed value", "", ({ buffers }) => rowButton(nameCode(buffers.join(", ")))],
    ["Layer and line", "optional", layerAndLine],
    ["Size", "number", ({ figures }) => size(figures.bytes)],
    [
      "Made again",
      "number optional",
      ({ figures }) => (figures.repeats > 1 ? `${figures.repeats} times` : "once"),
    ],
    ["Operations", "number", ({ figures }) => rounded(figures.operations)],
  ];
  const costliest = [...records].sort((a, b) => b.figures.operations - a.figures.operations);
  return choiceTable(costliest, columns, ({ buffers }) => search.lookFor(buffers[0]));
}

function recordTable(records) {
  const outcome = ({ pass, refusal }) =>
    twoLines(refusal ? element("span", "refused", "refused") : "done", pass);
  const changeAndReason = ({ change, source, refusal }) =>
    element("div", "change", code(change), " ", note(source ?? ""), element("div", "", refusal ?? ""));
  const columns = [
    ["Outcome", "short", outcome],
    ["Change, source line and reason", "", changeAndReason],
  ];
  return table(refusalsFirst(records), columns);
}
